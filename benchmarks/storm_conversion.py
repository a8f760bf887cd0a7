"""The time that `from_storm` takes to convert a model, beside Storm's time to build it.

Run `python benchmarks/storm_conversion.py MODEL PROPERTY [CONSTANTS]`. Times are CPU seconds.
"""

import sys
import time

from cvxbirl.files.storm import from_storm
from cvxbirl.files.storm_input import built

if __name__ == "__main__":
    path, asked, *constants = sys.argv[1:]
    start = time.process_time()
    model, question = built(path, asked, ",".join(constants))
    middle = time.process_time()
    problem = from_storm(model, question.formula)
    end = time.process_time()
    print(f"{problem.mdp}: built in {middle - start:.2f} s, converted in {end - middle:.2f} s")
