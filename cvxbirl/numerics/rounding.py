"""What counts as zero, by how a number was worked out. Each is a share of the terms behind it."""

OF_A_BACKUP = 1e-14  # one step's reward and values, such as an action's gain or a loop's mean
OF_A_SUM = 1e-13  # over a trajectory or an occupancy
OF_A_SOLVE = 1e-11  # of a linear system in the states, such as an advantage
OF_AN_OPTIMUM = 1e-7  # what a convex solver leaves of a reward
