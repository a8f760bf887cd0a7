"""How a reward becomes behaviour, with derivatives.

base.py has what every agent offers, and demand.py the trips that one is asked to make. There are
three kinds of agent.

- optimal.py: those that choose by Q*. shortest_routes.py simulates one on a large network.
- soft.py: the one that plans for its own errors. On a network, route_choice.py solves it for many
goals at once on the graph of links.py, and route_trips.py reads the answers off.
- trajectories.py: the one that picks a whole path. It rests on paths.py, path_steps.py and
path_moves.py.
"""
