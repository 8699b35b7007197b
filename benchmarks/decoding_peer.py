"""pyctcdecode's side of `benchmarks.decoding`. It runs in an environment of its own, with none of Keel."""

import json
import sys
import time

import numpy as np
import pyctcdecode

if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    runs = []
    emissions = list(np.load(job["emissions"]).values())
    decoder = pyctcdecode.build_ctcdecoder(job["labels"], job["lm"])
    for alpha, beta, unknown in job["weights"]:
        decoder.reset_params(alpha=alpha, beta=beta, unk_score_offset=unknown)
        began = time.perf_counter()
        texts = [decoder.decode(one, beam_width=job["beam"]) for one in emissions]
        runs.append({"seconds": time.perf_counter() - began, "texts": texts})
    print(json.dumps(runs))
