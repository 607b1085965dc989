// Where the logits come from: whole rows, or a rank's shard of each. All that reads logits does so
// through the functions that load.cuh has, and a program chooses whose those are.

#include "generated/source.cuh"

using namespace LOGITS_SOURCE;
