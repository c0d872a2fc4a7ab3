"""tallywatch: daily monitors on a payments platform's transactions."""
