"""What the input has now, what has changed since the plan, and what is pending."""
