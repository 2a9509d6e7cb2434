"""The public losses. Each checks its arguments, runs a loss on every row, and reduces the rows."""
