"""Thread limits."""

from threadpoolctl import ThreadpoolController

# The dense arrays here are thin, and a second BLAS thread doubles the time spent on them.
one_thread = ThreadpoolController().wrap(limits=1, user_api="blas")
