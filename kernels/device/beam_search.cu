// One step of beam search, in three kernels. A request's beams are adjacent rows, with a slot each.
//
// `scan_beams` has each beam offer its best tokens. `select_beams` merges a request's offers, keeps
// the sequences that finish, and leaves each slot its next move. `move_beams` makes those moves.
// A beam's best child stays in its slot, and further children take the slots of beams that have
// none, so no history is overwritten while it is being copied.

#include "core/result.cuh"
#include "layers/beam_log_probs.cuh"
#include "scan/launch.cuh"
#include "select/choose.cuh"

constexpr int kMaxBeams = sizeof(decltype(Tables::beam_search)::offers) / sizeof(int) / 2;
constexpr int kLowest = -kIntMax - 1;        // an order key below that of any float
constexpr int kUndecided = 0, kGoesOn = -1;  // any other `outcome` is a finish reason

// An offer is a token, and the reason why it would finish its beam.
INLINE int make_offer(int token, int reason) { return token * 8 + reason; }
INLINE int offered_token(int offer) { return offer / 8; }
INLINE int offered_reason(int offer) { return offer % 8; }

INLINE bool is_beam(const State& state) { return state.core.live && state.beam_search.width; }

// Warp 0: offers the first n candidates, up to the one that makes `width` that go on. One
// that finishes counts only among the best `width`. Spoils the block's copy of the state.
INLINE int make_offers(int n, bool are_log_probs) {
  Row& row = shared().row;
  auto& tables = row.tables().beam_search;
  int length = row.length() + 1, width = row.state.beam_search.width, offers = 0;
  for (int i = 0, going_on = 0; i < n && going_on < width; ++i) {
    Token token = shared().candidates.token[i];
    sync_warp();
    if (lane() == 0) {
      row.tokens()[length - 1] = row.state.core.last_token = token.id;
      row.state.core.length = length;
    }
    sync_warp();
    int reason = finish_reason(row, length);
    if (reason != kNone && i >= width) continue;
    if (lane() == 0) {
      tables.offers[offers] = make_offer(token.id, reason);
      tables.offer_log_probs[offers] =
          are_log_probs ? token.value : BeamLogProbsLayer::log_prob(row, token.value, token.id);
    }
    ++offers;
    going_on += reason == kNone;
  }
  return offers;
}

// The whole block: what turns the view, whose maximum is `top`, into log-probs.
INLINE decltype(State::beam_log_probs) normaliser_of(float top) {
  return {top == -INF ? 0 : top, fabsf(top) < INF ? logf(kept_mass()) : 0,
          top == INF ? best_token().id : -1};
}

// The first launch reads the model's logits, which is all that a beam without `edits` needs. The
// second reads the edited log-probs of the others.
KERNEL scan_beams(const ScanBeamsArgs args) {
  Row& row = shared().row;
  RowBlock place(args.blocks);
  auto is_edited = [&] { return (row.state.core.uses & args.edits) != 0; };
  auto is_wanted = [&] {
    return is_beam(row.state) && row.state.core.cum_log_prob > -INF &&
           (!args.second || is_edited());
  };
  const Workspace* workspace = scan_slot(args, place, false, is_wanted);
  if (!workspace) return;
  if (args.others && threadIdx.x == 0)
    static_cast<long long*>(args.others)[place.index] =
        is_beam(row.state) ? -1 : slot_of(args, place.index);
  if (!row.running() || !is_wanted()) return;

  float top = open_view(row.logits, row.active & kEditingLayers, row.plan.scale, row.plan.detail,
                        workspace->sampled)
                  .value;
  bool normalises = !args.second || row.state.beam_search.renormalizes;
  auto normaliser = normalises ? normaliser_of(top) : row.state.beam_log_probs;
  if (!args.second) {
    if (threadIdx.x == 0) global(row.stored)->beam_log_probs = normaliser;
    if (is_edited()) return;
  }
  bool failed = top != top || (args.second && top == INF);
  int n =
      failed || top == -INF ? 0 : gather_best(top == INF ? 1 : row.state.beam_search.num_offers);
  publish(row.state.beam_log_probs, normaliser);  // only now, since the edits have used the first
  if (warp() != 0) return;
  int offers = make_offers(n, !normalises);
  if (lane() == 0) global(row.stored)->beam_search.offer_count = failed ? -1 : offers;
}

// A beam and one of its offers.
struct Extension {
  int parent, offer;
  float log_prob;
};

// What `select_beams` knows about each slot of its request.
struct Member {
  int slot;
  float sum;
  short rank, offer_count, next_offer;
  short new_rank;    // the rank of the extension that gets the slot, or -1
  Extension head;    // the best offer that has not been taken
  int head_key;      // its order key, or `kLowest`
  int finished_key;  // that of the score of the slot's finished sequence, or `kLowest`
  int finished_parent, finished_token;  // what replaces that sequence, unless the parent is -1
};

struct Search {
  Member members[kMaxBeams];
  Extension chosen[kMaxBeams];  // those that go on, by rank
};
static_assert(sizeof(Search) <= sizeof(Shared::histogram));

INLINE Search& search() { return *reinterpret_cast<Search*>(&shared().histogram); }

INLINE State& state_of(const SlotArgs& args, long long slot) {
  return *reinterpret_cast<State*>(static_cast<char*>(args.states) + slot * kStateBytes);
}
INLINE auto& beam_tables(const SlotArgs& args, long long slot) {
  return static_cast<Tables*>(args.tables)[slot].beam_search;
}
INLINE const int* tokens_of(const SlotArgs& args, long long slot) {
  return static_cast<const int*>(args.tokens) + slot * args.max_seq_len;
}

// Any thread: the score of a sequence of n generated tokens.
NOINLINE float length_score(float sum, int n) {
  return sum == 0 ? 0 : sum / powf(n, shared().row.state.beam_search.length_penalty);
}

// Any thread: makes a member's next offer its head.
INLINE void load_head(const SlotArgs& args, int place) {
  Member& member = search().members[place];
  member.head_key = kLowest;
  if (member.next_offer >= member.offer_count) return;
  const auto& tables = beam_tables(args, member.slot);
  int next = member.next_offer++;
  member.head = {place, tables.offers[next], tables.offer_log_probs[next]};
  float sum = member.sum + member.head.log_prob;
  float bonus = __fmul_rn(shared().row.state.beam_search.diversity_rate, member.rank);
  if (sum > -INF) member.head_key = order_key(fmaxf(sum + bonus, -INF) + 0.f);
}

// Any thread: fills in a member. False if that row is not this beam of the block's request, in step
// with the others and healthy.
INLINE bool load_member(const SelectBeamsArgs& args, int place) {
  const Row& row = shared().row;
  if (blockIdx.x + place >= args.rows) return false;
  long long slot = slot_of(args, blockIdx.x + place);
  if (slot < 0 || slot >= args.max_batch_size) return false;
  const State& state = state_of(args, slot);
  auto core = state.core;
  auto beam = state.beam_search;
  if (!core.live || core.finish != kNone || core.length != row.length() || beam.place != place ||
      beam.request != row.state.beam_search.request || beam.offer_count < 0)
    return false;
  Member& member = search().members[place];
  member = {int(slot), core.cum_log_prob, short(beam.rank), 0, 0, -1};
  member.offer_count = core.cum_log_prob > -INF ? beam.offer_count : 0;
  member.finished_key = beam.finished_length ? order_key(beam.finished_score) : kLowest;
  member.finished_parent = -1;
  load_head(args, place);
  return true;
}

// One whole warp: the place of the member with the highest `key`, and of those the lowest `order`.
template <class Key, class Order>
INLINE int find_member(int width, Key key, Order order) {
  long long best = kLowest * (1ll << 32);
  for (int place = lane(); place < width; place += 32) {
    const Member& member = search().members[place];
    best = max(best, key(member) * (1ll << 32) + (kIntMax - order(member) * kMaxBeams - place));
  }
  int top = warp_max(int(best >> 32));
  return (kIntMax - warp_max(best >> 32 == top ? int(best) : 0)) % kMaxBeams;
}

// One whole warp: the place of the best finished sequence, or of the worst. None is worst of all.
NOINLINE int find_finished(int width, bool worst) {
  return find_member(
      width, [&](const Member& m) { return worst ? ~m.finished_key : m.finished_key; },
      [](const Member&) { return 0; });
}

// Warp 0: keeps an extension that finishes, if it beats the worst of those kept so far.
INLINE void keep_finished(const SlotArgs& args, int width, Extension extension) {
  Member& worst = search().members[find_finished(width, true)];
  if (lane() != 0) return;
  int n = shared().row.generated() + 1;
  float sum = search().members[extension.parent].sum + extension.log_prob;
  float score = fmaxf(length_score(sum, n), -INF) + 0.f;
  if (order_key(score) <= worst.finished_key) return;
  worst.finished_key = order_key(score);
  worst.finished_parent = extension.parent;
  worst.finished_token = offered_token(extension.offer);
  auto& beam = state_of(args, worst.slot).beam_search;
  beam.finished_score = score, beam.finished_sum = sum;
  beam.finished_length = n, beam.finished_reason = offered_reason(extension.offer);
}

// Warp 0: takes the offers best first, until `width` go on. Returns how many do.
INLINE int merge_offers(const SlotArgs& args, int width) {
  int chosen = 0;
  for (int taken = 0; chosen < width; ++taken) {
    int place = find_member(
        width, [](const Member& m) { return m.head_key; }, [](const Member& m) { return m.rank; });
    if (search().members[place].head_key == kLowest) break;
    Extension extension = search().members[place].head;
    sync_warp();
    if (offered_reason(extension.offer) == kNone) {
      if (lane() == 0) search().chosen[chosen] = extension;
      ++chosen;
    } else if (taken < width) {
      keep_finished(args, width, extension);
    }
    if (lane() == 0) load_head(args, place);
    sync_warp();
  }
  return chosen;
}

// Warp 0: `kGoesOn`, or the reason with which the search ends.
INLINE int judge_search(const SlotArgs& args, int width, int chosen) {
  const Row& row = shared().row;
  const auto& beam = row.state.beam_search;
  const Member* members = search().members;
  float best_sum = -INF;
  for (int i = lane(); i < chosen; i += 32)
    best_sum =
        fmaxf(best_sum, members[search().chosen[i].parent].sum + search().chosen[i].log_prob);
  int n =
      beam.horizon ? min(beam.horizon, row.max_seq_len - row.prompt_length()) : row.generated() + 1;
  float best_possible = length_score(warp_max(best_sum), n);
  int worst = members[find_finished(width, true)].finished_key;
  if (chosen &&
      (worst == kLowest || (!beam.stops_when_full && best_possible > from_order_key(worst))))
    return kGoesOn;
  const Member& best = members[find_finished(width, false)];
  return best.finished_key == kLowest ? kError
                                      : state_of(args, best.slot).beam_search.finished_reason;
}

// One thread: gives each rank a slot. Ranks without an extension become idle copies of the best.
INLINE void assign_slots(int width, int chosen) {
  Member* members = search().members;
  for (int rank = chosen - 1; rank >= 0; --rank)
    members[search().chosen[rank].parent].new_rank = rank;
  for (int rank = 0, vacant = 0; rank < width; ++rank) {
    Extension& extension = search().chosen[rank];
    if (rank >= chosen) extension = {search().chosen[0].parent, search().chosen[0].offer, -INF};
    if (members[extension.parent].new_rank == rank) continue;
    while (members[vacant].new_rank >= 0) ++vacant;
    members[vacant].new_rank = rank;
  }
}

// The whole block: copies the tokens of the sequences that have just been kept.
INLINE void copy_finished(const SlotArgs& args, int width) {
  const Row& row = shared().row;
  int n = row.generated();
  for (int place = 0; place < width; ++place) {
    const Member& member = search().members[place];
    if (member.finished_parent < 0) continue;
    const int* output = tokens_of(args, search().members[member.finished_parent].slot);
    for (int i = threadIdx.x; i <= n; i += kThreads)
      beam_tables(args, member.slot).finished_tokens[i] =
          i < n ? output[row.prompt_length() + i] : member.finished_token;
  }
}

// One block per row; that of a request's first beam does the work. A request that it leaves
// undecided fails.
KERNEL select_beams(const SelectBeamsArgs args) {
  const Row& row = open_own_slot(args);
  if (!is_beam(row.state) || !row.running() || row.state.beam_search.place != 0) return;
  int width = row.state.beam_search.width;
  static_assert(kMaxBeams <= kThreads);
  if (!block_min(int(threadIdx.x >= width || load_member(args, threadIdx.x)))) return;
  if (warp() == 0) {
    int chosen = merge_offers(args, width), outcome = judge_search(args, width, chosen);
    if (outcome == kGoesOn && lane() == 0) assign_slots(width, chosen);
    sync_warp();
    for (int place = lane(); place < width; place += 32) {
      const Member& member = search().members[place];
      auto& beam = state_of(args, member.slot).beam_search;
      beam.outcome = outcome;
      if (outcome != kGoesOn) continue;
      Extension extension = search().chosen[member.new_rank];
      beam.rank = member.new_rank;
      beam.parent = extension.parent, beam.parent_length = row.length();
      beam.token = offered_token(extension.offer), beam.log_prob = extension.log_prob;
      beam.sum = search().members[extension.parent].sum + extension.log_prob;
    }
  }
  __syncthreads();
  copy_finished(args, width);
}

// The whole block: makes the sequence, whose tokens are in place, end at `length`.
NOINLINE void resize_beam(int length) {
  Row& row = shared().row;
  int from = row.length();
  __syncthreads();
  if (threadIdx.x == 0) set_length(row, length, length ? row.tokens()[length - 1] : -1);
  __syncthreads();
  observe_layers(row, from, length);
}

// The whole block: takes back the tokens from the first on which `parent` differs.
INLINE void rewind_to_fork(const Row& row, const int* parent) {
  int common = row.length();
  for (int i = row.prompt_length() + threadIdx.x; i < common; i += kThreads)
    if (row.tokens()[i] != parent[i]) common = i;
  common = block_min(common);
  if (common < row.length()) resize_beam(common);
}

// The whole block: adds the rest of the parent's tokens, and the new one.
INLINE void extend_beam(const Row& row, const int* parent) {
  const auto& beam = row.state.beam_search;
  for (int i = row.length() + threadIdx.x; i <= beam.parent_length; i += kThreads)
    row.tokens()[i] = i < beam.parent_length ? parent[i] : beam.token;
  resize_beam(beam.parent_length + 1);
}

// One block per row. Layers that keep their state in torch need one launch that only rewinds, and
// then one that only extends.
KERNEL move_beams(const MoveBeamsArgs args) {
  Row& row = open_own_slot(args);
  auto& core = row.state.core;
  auto& beam = row.state.beam_search;
  int index = blockIdx.x;
  bool moves = is_beam(row.state) && row.running() && beam.outcome == kGoesOn;
  int parent = moves ? index - beam.place + beam.parent : index;
  if (unsigned(parent) >= unsigned(args.rows)) moves = false, parent = index;  // a repeated slot
  long long parent_slot = slot_of(args, parent);
  moves &= parent_slot >= 0 && parent_slot < args.max_batch_size;
  if (moves && args.rewinds && parent != index) rewind_to_fork(row, tokens_of(args, parent_slot));
  if (moves && args.extends) extend_beam(row, tokens_of(args, parent_slot));
  __syncthreads();
  if (threadIdx.x == 0 && args.extends) {
    static_cast<long long*>(args.parents)[index] = parent;
    if (is_beam(row.state)) {
      if (moves) core.cum_log_prob = beam.sum;
      if (!moves && row.running()) {
        bool decided = beam.outcome > 0;
        core.finish = decided ? beam.outcome : kError;
        core.fault = decided ? kNoTokenLeft : beam.offer_count < 0 ? kNanLogits : kSplitSearch;
      }
      beam.outcome = kUndecided;
      Result{args.result}.put(index, row_outcome(row), moves, moves ? beam.log_prob : 0);
    }
  }
  if (warp() == 0 && is_beam(row.state)) store_state();
}
