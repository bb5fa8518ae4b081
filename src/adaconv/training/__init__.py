"""Train, score, apply and export a model. Each command of the command line is a function here."""
