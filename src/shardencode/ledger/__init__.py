"""The state that is kept beside the output: manifest, plan, receipts and marks."""
