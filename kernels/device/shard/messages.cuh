// What the ranks tell each other about a row, and what each remembers between exchanges.
// cuda/exchanges.py describes the exchanges. The whole block calls every function here.

#include "core/hooks.cuh"
#include "select/choose.cuh"
#include "shard/source.cuh"

// cuda/shards.py declares the messages. A `ShardSummary` is followed by the rank's best tokens, or
// for a large k by the first histogram of counts, and a `ShardPick` by the best tokens to report.
INLINE Token token_of(const ShardPick& pick) { return {pick.value, pick.id}; }
INLINE void set_token(ShardPick& pick, Token token) {
  pick.value = token.value, pick.id = token.id;
}

// One row's messages in an all-gather.
template <class Head>
struct Message {
  char *outgoing, *incoming;
  long long stride;  // from one rank's message to the next

  INLINE Message(const ShardArgs& args, int index, void* gathered, int tokens) {
    long long size = sizeof(Head) + tokens * sizeof(Token);
    outgoing = static_cast<char*>(args.outbox) + index * size;
    incoming = static_cast<char*>(gathered) + index * size;
    stride = args.rows * size;
  }
  INLINE Head& mine() const { return *reinterpret_cast<Head*>(outgoing); }
  INLINE Token* my_tokens() const { return reinterpret_cast<Token*>(&mine() + 1); }
  INLINE const Head& from(int rank) const {
    return *reinterpret_cast<const Head*>(incoming + rank * stride);
  }
  INLINE const Token* tokens_from(int rank) const {
    return reinterpret_cast<const Token*>(&from(rank) + 1);
  }
};

INLINE Message<ShardSummary> summaries(const ShardArgs& args, int index) {
  return {args, index, args.summaries, args.num_top};
}
INLINE Message<ShardMass> kept_masses(const ShardArgs& args) {
  return {args, int(blockIdx.x), args.kept_masses, 0};
}
INLINE Message<ShardPick> picks(const ShardArgs& args) {
  return {args, int(blockIdx.x), args.picks, args.reported};
}

// How a row gets its token.
enum Way : int {
  kCertain,     // one token has all the mass, or the row has failed
  kCandidates,  // every rank draws from the merged best tokens
  kPlain,       // there is no filter: the summaries' masses choose the rank that draws
  kCut,         // the ranks' kept masses do
};

// The same in every thread, and but for `floor` on every rank.
struct Progress {
  int awaits;  // the next exchange in which the row takes part
  Way way;
  float top;    // the row's maximum
  Token token;  // once it is known; the id is -1 until then

  // A search: the order key at which its histogram starts, the width of a bin as a power of two,
  // the value below which it need not look, and the count or mass that it has yet to reach.
  int high, shift;
  float floor;
  double target;

  // The cut keeps what lies above `last.value`, and the first `ties` tokens that have that value.
  // There is none while `ties` is 0. Only a row of `kCandidates` knows `last.id`.
  Token last;
  int ties;
  float clipped;                  // as `keep_through` takes it
  float tie_weight, last_weight;  // after the late filters
};
static_assert(sizeof(Progress) <= kProgressBytes);

// Of the tiles that reach `bound`, empties all but the best k, which hold the best k tokens. A
// shard far from the likely tokens is flat, and there the maxima of most tiles may tie.
INLINE void keep_best_tiles(int k, float bound) {
  Shared& sh = shared();
  int tiles = queue_tiles(bound);
  if (tiles <= max(k + k / 2, kWarps) || tiles > kMaxCandidates) return;
  if (int i = threadIdx.x; i < kMaxCandidates)
    sh.candidates.key[i] = i < tiles ? key_of(sh.tiles[sh.tile_queue[i]].top, sh.tile_queue[i]) : 0;
  __syncthreads();
  rank_keys(tiles, [&](int index, Key, int place) {
    if (place >= k) sh.tiles[sh.tile_queue[index]].top = -INF;
  });
  __syncthreads();
}

// Writes the view's best k tokens, and -inf in the places that are left. This ends the view.
NOINLINE void post_best(int k, Token* tokens) {
  int n = 0;
  if (shared().view.top > -INF) {
    float bound = bound_rank(k);
    keep_best_tiles(k, bound);
    n = gather_leaders(0, {bound, kIntMax});
    if (n < 0) n = gather_leaders(0, find_rank(k), kMaxTiles);
  }
  if (int i = threadIdx.x; i < k)
    global(tokens)[i] = i < n ? shared().candidates.token[i] : Token{-INF, kIntMax};
  __syncthreads();
}

// Merges what the ranks' `post_best` wrote, `stride` bytes apart, into candidates. Returns how many
// of the best k there are. A token's place is the number of tokens before it in all the lists.
NOINLINE int merge_best(const Token* first, long long stride, int ranks, int k,
                        SoftmaxScale softmax) {
  auto of = [&](int rank) { return global(first) + rank * (stride / int(sizeof(Token))); };
  auto& candidates = shared().candidates;
  int n = 0;
  __syncthreads();
#pragma unroll 1
  for (int item = threadIdx.x; item < ranks * k; item += kThreads) {
    Token token = of(item / k)[item % k];
    int place = token.value > -INF ? 0 : k;
#pragma unroll 1
    for (int rank = 0; rank < ranks && place < k; ++rank) {
      int low = 0, high = k;
      while (low < high) {
        int middle = (low + high) / 2;
        Token other = of(rank)[middle];
        if (ranks_within(other.value, other.id, {token.value, token.id - 1})) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      place += low;
    }
    if (place >= k) continue;
    candidates.token[place] = token;
    candidates.weight[place] = softmax(token.value);
    ++n;
  }
  return min(block_sum(n), k);
}

// Opens the view of this rank's tokens, with weights relative to the shard's own maximum.
NOINLINE Token open_local_view(const Workspace* workspace, Detail detail, bool raw = false) {
  const Row& row = shared().row;
  return open_view(row.logits, raw ? 0 : row.active & kEditingLayers,
                   raw ? kUnitScale : row.plan.scale, detail,
                   raw ? workspace->reference : workspace->sampled);
}

// The same with weights relative to the row's maximum `top`, and through the early filters.
NOINLINE void open_shard_view(const Workspace* workspace, float top) {
  Shared& sh = shared();
  float local = open_local_view(workspace, sh.row.plan.detail).value;
  if (sh.view.measured) {
    float factor = SoftmaxScale(top, sh.view.scale)(local);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) sh.tiles[own_tile(i)].mass *= factor;
  }
  publish(sh.view.top, top);
  if (sh.row.active & kEarlyLayers) filter_early();
}
