"""Every threshold that a verdict rests on, beside what set it. docs/noise.md explains the model.

"Healthy" is the most that healthy rows reach in `make noise` on SmolLM2 and Granite, on a CPU, in either dtype and at
either level. "Reasoned" marks a figure that no measurement there sets, though all of its runs are judged with it.
"""

# The floor, as a distance

# The spacing of a 16-bit type's values, at its widest. For float32, reasoned from sums in another order.
ROUNDING = {"float32": 5e-5, "float16": 2**-10, "bfloat16": 2**-7}
QUANTIZED_ROUNDING = 2**-4  # reasoned: half of fp8's spacing
PER_POSITION = 1e-7  # reasoned: RoPE's angles are float32, so their error grows with the position
MOST_HIDDEN_LAYERS = 3  # reasoned: each unseen layer adds the rounding again, up to this many
MOST_GROWTH = 16  # the floor follows a row's earlier distances up to this many times its least. In bfloat16: 12.5%.
FROM_CONTEXT = 0.25  # reasoned: the share of an earlier row's distance that attention passes on
ONSET = 1 / 4  # of the floor, at a row's first difference. Healthy rows reach 5.2 times that, against ALONE.
AT_HEADS = 2  # times the floor, at attention's output. Without it, a healthy row of Granite reaches 8.
AT_LOGITS = 2  # the same for a row of logits alone, whose norm can be near zero. Without it, SmolLM2 reaches 6.9.
FEWEST_TWINS = 4  # reasoned: healthy pairs of requests whose median then is a floor for the run's other twins
CALIBRATED_LAYERS = 30  # SmolLM2's. Reasoned: at the end of a deeper model, rounding grows as the root of the depth.
# Keys magnify their rounding from this size on, up to a multiple of what the median row shows. Set on a random Qwen2
# with large key biases, not on a trained one.
MILD_KEY, SHARP_OVER_MEDIAN = 10, 2

# Distances

NEAR_ZERO = 1 / 4  # reasoned: no row counts as smaller than this share of its checkpoint's usual norm
LARGEST_DISTANCE = 50  # reasoned: past this ratio of norms, the distance is relative to the larger row
STRAIGHT = 0.25  # reasoned: a row is only stretched if it turns by less than this share of its growth
# Reasoned: tipped scales move a row by at most its own size, and its norm by at most an octave. With a tenth to spare.
TIPPED = 1.1
# A row is erratic where one element is this share of its norm, or if it was this many times the median row's distance
# apart before. Reasoned from massive activations. ALONE_IF_ERRATIC has what such rows reach.
SPIKY, UNSTEADY = 0.6, 3

# Flipped MoE routes, which are as large in float16 as in bfloat16

SEEN_FLIP = 0.11  # the floor at an MoE's output where the routes differ. Healthy: a distance of 66%, which is 6 floors.
UNSEEN_FLIP = 0.015  # the floor where routes are not recorded. Healthy: 5.6 floors at the next cache row.
CALIBRATED_EXPERTS = 8  # Granite's for each token. Reasoned: with fewer, both floors grow in proportion.
FEWEST_AFTER_A_FLIP = 8  # neighbours that flips do not explain: TOGETHER has what such runs reach without these floors
TIES_IN_FLOAT32 = 2e-4  # reasoned: the share of routes that float32's rounding may flip

# What makes a fault, as multiples of the floor. What is unexplained starts at a share of each.

UNEXPLAINED = 0.5
ALONE = 15  # one row. Healthy: 6.1.
ALONE_IF_ERRATIC, UNEXPLAINED_IF_ERRATIC = 40, 12  # healthy: 7.2
STRETCHED = 6  # one row's length alone. Healthy: 1, and 5 if it is erratic, where this grows as ALONE does.
TOGETHER = {2: 12, 4: 8, 8: 5, 32: 3.5}  # three quarters of so many neighbours. Healthy: 4, 3.1, 2.2 and 1.1.
BIASED = {4: 4, 8: 2.5, 32: 1.5}  # the same for norms that are off in one direction. Healthy: 1.4, 1.1 and 0.52.
# In place of UNEXPLAINED for those two, where the residual stream dilutes faults and rounding alike, as at `light`.
UNEXPLAINED_VIA_RESIDUAL = 0.3  # healthy, for TOGETHER: 2.8, 2.4, 1.9 and 0.92
DRIFT = {4: 24, 8: 12, 32: 4}  # final rows that are unexplained even without a jump. Healthy: 8.5, 8.3 and 2.5.
# Via the residual, most of so many rows this far over the floor are a fault if their median leaps by the third figure,
# and stays up by the fourth. With these, a SmolLM2 MLP that is a quarter too large shows at `light` in bfloat16.
STEP_ROWS, STEP_OVER_FLOOR, STEP_UP, STEP_STAYS = 16, 2, 4, 2
# Reasoned: one row proves a fault only if its later checkpoints stay this far out, or if it is GROSS times its limit.
STAYS_OUT, GROSS = 3, 2
WITH_A_PATTERN = 3  # reasoned: in `compare`, for a difference with a shape that rounding never has
# Reasoned, for a fault that is established: rows this far out count as having it, and if it is under FAINT, rows that
# do not show it are not thereby cleared.
ELEVATED, FAINT = 2, 7

# Logits and sampling

GAP = 6  # how far a near tie's two logits may move, in floors of the largest logit. Healthy: 3.7.
GAP_PER_ERROR = 8  # reasoned: the same in units of the row's own distance. Past it, the sampler moved them.
USUAL_LOGIT = 30.0  # about SmolLM2's largest, for taps without logits
FEWEST_FOR_A_TEMPERATURE, LEAST_TEMPERATURE_ERROR = 6, 0.05  # reasoned: gaps that are all scaled by at least this
# Reasoned from float32 sums over a vocabulary, which the recorder and the sampler add in different orders. Logits tie
# within `TIE` of tap/format/scores.py, which recorded scores depend on.
FLOAT32_SUM_ERROR, LOGPROB_ERROR = 1e-5, 2e-3
TOP_P_SLACK = 0.01  # reasoned: of probability mass, for kernels that search for the cut and do not sort

# Other checks. All are reasoned.

GROSS_LOAD = 0.5  # a connector's load is this far from what was stored, which no compression explains
# Ranks' digests hold two float16 sums of a row, so a size can be three times off. Under the resolution they agree.
# One row is a fault past ALONE if the rest of its batch agrees, or else if it is as far off as an unrelated row. So are
# DIGEST_ROWS rows whose median is past ALONE.
DIGEST_RESOLUTION, DIGEST_LEAST_BOUND, DIGEST_GROSS, DIGEST_ROWS = 2**-8, 2**-6, 1, 8
FEWEST_FROZEN_TOKENS = 3  # two ids may share an embedding, as reserved ones do
MOST_SENDS_OF_THE_SAME = 2  # a trainer may send its weights for a validation, and again for the rollouts after it
DEFAULT_REL, NOISE_WITHOUT_A_FLOOR = 0.05, 0.01  # for dumps that do not say how they were computed
# A checkpoint is laid out differently if it is this far off in every layer and LOUD floors in the first, while what
# follows stays within GROWTH floors. A cache row must also keep its norm to within QUIET floors.
OTHER_LAYOUT, LAYOUT_LOUD, LAYOUT_GROWTH, LAYOUT_QUIET = 0.1, 3, 8, 2

# Which twin is blamed, and which pattern is named. All are reasoned.

NORM_SLACK, FEWEST_NORMS = 1.25, 3  # how far outside the range of so many neighbours a healthy norm may fall
NEARER = 4  # how many times nearer to one twin a third must be to take its side
PATTERN_TOLERANCE, PATTERN_LEAVES = 3, 1 / 3  # what a pattern may leave: in floors, and of the difference
FEWEST_FOR_AN_OFFSET = 3  # rows
FEWEST_FOR_AN_ORDER, FINE_FLOOR = 8, 1e-3  # rows for `permuted` and `rotated`, or for the former a floor under this
# From sketches, `permuted` is this far off, and keeps its norm and peak to within KEPT_NORM. Shuffled rows are 141%
# apart, and SmolLM2's cache rows under a wrong RoPE base 62%.
PERMUTED, PERMUTED_IF_ROTARY, KEPT_NORM = 0.5, 1, 0.03
SORTED_BY_CHANCE = 0.3  # over the root of the width: how near any two rows of one distribution are when sorted
SAME_COLUMN = 0.15  # a column that has moved is this near to where it came from
ROTATED_GROWTH = 1 / 20  # times the distance squared: a tenth of what any other error adds to the norm
