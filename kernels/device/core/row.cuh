// What a block knows about its row.
//
// `State` (a slot's parameters and counters) and `Tables` (its arrays) are generated from the
// layers' Python declarations, with one member per layer.

#include "generated/config.cuh"
#include "platform/warp.cuh"

#define INF __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)
constexpr float kFloatMax = 3.402823466e38f;
constexpr int kIntMax = 0x7fffffff;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// A warp reads one tile at a time, and each of its lanes one span of consecutive tokens.
constexpr int kSpan = 8;
constexpr int kTile = 32 * kSpan;
constexpr int kWarps = kThreads / 32;
constexpr int kMaxTiles = kTableWidth / kTile;

template <int Bytes>
struct Stored {
  using Type = unsigned short;
};
template <>
struct Stored<4> {
  using Type = float;
};
using Logit = Stored<kDtype == kFloat32 ? 4 : 2>::Type;

struct Span {
  float z[kSpan];
};

// What the scan records about a tile besides its maximum.
enum Detail { kNothing, kMass, kBestId };

// How to sample a row. Layers fill in the first group; `complete_plan` derives the second.
struct Plan {
  unsigned long long seed;
  long long position;  // tokens generated so far
  float temperature;   // above 0: a greedy row has top_k == 1
  int top_k;           // 0 is off
  float top_p;         // 1 is off
  bool clipped;
  bool joint;    // there is a top-k, and top-p is measured on the set before it
  int logprobs;  // -1 is off
  int logprobs_mode;
  int given;         // -1, or the token that takes the place of the draw
  bool needs_final;  // the final distribution is reported, not just drawn from

  float scale;  // turns a difference of levels into a base-2 exponent
  Detail detail;
  bool scores_reference;  // log-probs come from `Row::reference`
};

struct Row {
  State state;  // a copy, which `store_state` writes back
  State* stored;
  Tables* slot_tables;
  int* slot_tokens;  // the prompt, in which -1 is a placeholder, then the output
  const Logit* logits;
  const Logit* reference;  // the logits behind raw log-probs
  const unsigned* bitmask;
  int bitmask_words;
  int vocab, tiles, max_seq_len;
  int positions;  // how many rows of logits a verification has for it
  bool skipped;
  LayerBits active;  // a bit for each layer that acts on this row in this launch
  Plan plan;

  INLINE Tables& tables() const { return *global(slot_tables); }
  INLINE int* tokens() const { return global(slot_tokens); }
  INLINE int length() const { return state.core.length; }
  INLINE int prompt_length() const { return state.core.prompt_length; }
  INLINE int generated() const { return length() - prompt_length(); }
  INLINE bool running() const { return state.core.live && state.core.finish == kNone; }
  INLINE int token(int position) const {
    return position == length() - 1 ? state.core.last_token : tokens()[position];
  }
};

// Any thread. A placeholder equals no token, and no other placeholder.
INLINE bool same_token(int a, int b) { return (a == b) & (a >= 0); }

// The callback that does nothing.
struct Idle {
  template <class... Any>
  INLINE void operator()(const Any&...) const {}
};
