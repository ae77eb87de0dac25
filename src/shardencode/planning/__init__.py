"""What the input has now, what has changed since the plan, and what is pending. `setup.set_up` asks, in this order:

What does the output hold?       prior
What does the input have?        input, extending, inner_outputs
Which shards, and may we write?  changes, selection, overwriting
Is it the same recipe?           examining, recipe, decisions, captions, older.values
Are they the same samples?       checksums, contents, pairing, older.inputs
Is it safe to go on?             policy, renaming, refiltering
Is a skip worth another try?     retrying, trial
"""
