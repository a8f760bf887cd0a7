"""The sizes at which the package changes from one algorithm to another, each with its reason.

None changes an answer by more than rounding, unless its comment says so. Code reads them as
`switches.NAME` when it runs, so a test can set one to 0 here and take the other path on a small
problem. Limits, past which input is refused, stand beside their checks instead.
"""

# Weights

# Up to here, work in proportion to the weights is cheap on a model of any size: a solve for each
# (the gradient of V, and with it dense Hessians and every unidentified direction), or a few plans
# for each (cutting planes, and mixtures of policies).
FEW_WEIGHTS = 64
# Past this, products with a (K, K) matrix are quicker than its entries, and a sparse root of the
# reward's norm is smaller than a triangular one.
DENSE_WEIGHTS = 200
# Where products will not do, as under a Laplace prior, entries are still written out up to here.
MAX_DENSE_WEIGHTS = 1500
# States times weights, past FEW_WEIGHTS: the gradient of V then takes 240 MB.
MAX_DENSE_CELLS = 30_000_000
# Past this, a maximum lies on too many region boundaries for the bundle to collect one by one.
BUNDLE_WEIGHTS = 100
# Route choice takes a solve for each weight and goal. Past this, copies of the model are quicker.
ROUTE_WEIGHTS = 200
# Past this rank, the search for dependent features costs more than most convex fits.
BASIS_RANK = 500
# Finite differences for one interval. Past this, a random sketch is quicker, and right to about 7%.
MAX_SLOPES = 200

# States

# Up to here, dense factors of I - γT are the quickest for any pattern.
TINY_MODEL = 128
# Up to here, numpy and a factorisation cost less than loading compiled loops, a plan is exact,
# and a remembered optimality region is met again often enough to keep.
SMALL_MODEL = 1500
# Up to here, a program with V in it is quicker than planes or a slow mixture of policies, even if
# its factors are dense.
DENSE_PROGRAM_STATES = 2500
# States times goals, or the trajectories of `mmp`. Up to here, copies of a discounted model cost
# less than loading the loops that solve for many at once.
DISCOUNTED_CELLS = 5000
# Below this, iterating in threads mostly waits for the interpreter's lock.
THREADED_STATES = 20_000
# Past this, the factors that precondition a weight for each state take gigabytes.
PRECONDITIONED_STATES = 300_000

# Pairs and transitions

# Transitions. Up to here a general solver fits a convex method the quickest. At 10,000 states it
# stops short.
SMALL_PROGRAM = 5000
# Entries of features in such a program. Past this and FEW_WEIGHTS, the interior point is several
# times quicker, since BLAS multiplies its dense columns.
SMALL_FEATURES = 200_000
# Pairs. Past this, an interior point solves a reward set's programs many times quicker than the
# simplex, which repays loading the compiler.
SIMPLEX_PAIRS = 1000
# Transitions. Past this, the search for states that cannot stay for ever is compiled. A model so
# large nearly always has the compiler loaded for planning.
COMPILED_SEARCH = 10_000
# Transitions, in the copies of a model that `mmp` plans in at once. Fewer cost more in overhead.
PLANNED_TOGETHER = 200_000
# Pairs. A smaller flat fit that fails the test of `Auto` is run to its end, to say exactly which
# weights are infinite.
COSTLY_PAIRS = 20_000
# Pairs times weights, over all the default restarts of a fit. Fewer may find a lower maximum.
RESTART_WORK = 50_000
# Transitions. Past this, no program looks for loops whose features cancel, so they need a margin.
FREE_LOOP_TRANSITIONS = 50_000
# Transitions in all the goals' copies. Past this, no program seeks finite values on the copies.
FINITE_VALUE_TRANSITIONS = 200_000
# Transitions in the copies for one block of goals. Fewer cost more in overhead.
BLOCK_TRANSITIONS = 50_000
# Transitions in all the goals' copies. Past this, unidentified directions are sought in only as
# many blocks of goals as it takes.
IDENTIFIED_TRANSITIONS = 300_000

# Matrices

# Weights times estimated transitions. Past this, the model's part of a standard error comes from
# random replicates, and is right to about 9%. Intervals are widened to allow for that.
EXACT_NOISE = 2_000_000
# Rows of a convex fit's linear program. The simplex is the most exact, and past this the slowest.
SIMPLEX_ROWS = 5000
# Entries of a prior's second-order cones. The interior point takes 60 rows for each, so past this a
# general solver is the quicker.
FOLDED_ENTRIES = 300
# Pairs times draws. Past this, the whole program for a robust policy would take gigabytes.
DENSE_PROGRAM_ENTRIES = 30_000_000
# Up to so many entries, the rows of an optimality region are written out, however many the weights.
SMALL_MATRIX = 2_000_000
# Multiplications in a factorisation, for each state. Past this, the factors of many policies at
# once leave the cache, and iterating is quicker.
TABLE_OPERATIONS = 1500
# Numbers in a right-hand side from which solving in threads pays.
THREADED_NUMBERS = 50_000
# Equations from which SuperLU's supernodes are large enough for 8 columns at a time.
WIDE_PANELS = 200_000
