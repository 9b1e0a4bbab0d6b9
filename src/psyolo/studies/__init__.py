"""Studies: tables of training runs, for the paper's results and for custom ablations."""
