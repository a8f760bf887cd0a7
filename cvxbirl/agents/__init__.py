"""How a reward becomes behaviour, with derivatives.

base.py has what every agent offers, and demand.py the trips that one is asked to make. There are
three kinds of agent.

- optimal.py: those that choose by Q*. shortest_routes.py simulates one on a large network.
- soft.py: the one that plans for its own errors. On the network of links.py it is solved in the
blocks of goal_blocks.py, by route_choice.py at discount 1 and by discounted_routes.py below it, and
route_trips.py reads the answers off. Goals that share no factors go to newton_block.py, which rests
on table_systems.py.
- trajectories.py: the one that picks a whole path. It rests on paths.py, path_steps.py and
path_moves.py.
"""
