"""The exact path of an L1 term with any D.

`problem` stacks the L1 terms. `tableau` (a dense X of full column rank) and `pivoting` (any X) produce the
path's linear pieces, as defined in `segment`. `tie_breaking` selects among minimizers, and `trace` joins the
pieces into certified knots. `signal` produces the knots of a signal itself.
"""
