// What happens to slots between steps. One block serves one slot, except in `fork_slots`.

#include "core/reduce.cuh"
#include "core/slot.cuh"

// The whole block: how many of n tokens are left without the -1s at their end.
INLINE int without_padding(const long long* tokens, int n) {
  int length = 0;
  for (int i = threadIdx.x; i < n; i += kThreads)
    if (tokens[i] != -1) length = i + 1;
  return -block_min(-length);
}

// The whole block: copies n tokens to the sequence from position `at` on, with -1 for each that is
// outside the vocabulary. Returns how many lead the first of those.
INLINE int copy_tokens(const Row& row, int at, const long long* tokens, int n) {
  int valid = n;
  for (int i = threadIdx.x; i < n; i += kThreads) {
    long long token = tokens[i];
    bool known = token >= 0 && token < row.vocab;
    if (!known) valid = min(valid, i);
    row.tokens()[at + i] = known ? token : -1;
  }
  return block_min(valid);
}

// The whole block: makes the sequence end at `length`, tells the layers, and stores the state.
INLINE void move_end(Row& row, int length, int finish) {
  int from = row.length();
  __syncthreads();
  if (threadIdx.x == 0) {
    set_length(row, length, length ? row.tokens()[length - 1] : -1);
    row.state.core.finish = finish;
  }
  __syncthreads();
  observe_layers(row, from, length);
  if (warp() == 0) store_state();
}

// Where a change leaves a sequence. The whole block calls the functions that return one.
struct End {
  int length, finish;
};

// The whole block: copies a request's state and tables from the payload, into which its offsets
// count bytes. Returns the request's part of `new_tokens`.
INLINE const long long* unpack(const ChangeArgs& args, Row& row) {
  const char* payload = static_cast<const char*>(args.payload);
  Admission admission = reinterpret_cast<const Admission*>(payload)[blockIdx.x];
  auto copy = [&](void* to, long long from, long long bytes) {
    for (int i = threadIdx.x; i < bytes / 4; i += kThreads)
      static_cast<unsigned*>(to)[i] = reinterpret_cast<const unsigned*>(payload + from)[i];
  };
  copy(&row.state, admission.state, sizeof(State));
  for (int i = 0; i < admission.parts; ++i) {
    TablePart part = reinterpret_cast<const TablePart*>(payload + admission.first_part)[i];
    copy(reinterpret_cast<char*>(&row.tables()) + part.target, part.source, part.bytes);
  }
  __syncthreads();
  return static_cast<const long long*>(args.new_tokens) + admission.prompt;
}

// Gives a new request its prompt.
INLINE End admit(const ChangeArgs& args, Row& row, const long long* prompt) {
  int n = row.prompt_length();
  if (args.padded) publish(row.state.core.prompt_length, n = without_padding(prompt, n));
  bool valid = copy_tokens(row, 0, prompt, n) == n || args.placeholders;
  if (!valid) publish<unsigned char>(row.state.core.fault, kUnknownId);
  return {n, valid ? row.state.core.finish : kError};
}

// Gives a request that has run elsewhere its whole sequence. Its state says how far it has come.
INLINE End restore(Row& row, const long long* sequence) {
  copy_tokens(row, 0, sequence, row.length());
  return {row.length(), row.state.core.finish};
}

// Gives new parameters the past of the slot's request, whose state is still the stored one. They
// allow it `limit` tokens of output.
INLINE End update(Row& row, long long limit) {
  auto old = global(row.stored)->core, core = row.state.core;
  int n = old.length - old.prompt_length;
  core.prompt_length = old.prompt_length, core.fault = old.fault;
  core.cum_log_prob = old.cum_log_prob, core.sums_from = old.sums_from;
  // While log-probs are off, no sums are kept, and all those from `sums_from` on are the last one.
  if (old.logprobs >= 0 && core.logprobs < 0) core.sums_from = n;
  if (old.logprobs < 0 && core.logprobs >= 0)
    for (int i = old.sums_from + threadIdx.x; i < n; i += kThreads)
      sum_before(row, i) = old.cum_log_prob;
  publish(row.state.core, core);
  return {old.length, old.finish == kNone && n >= limit ? kLength : old.finish};
}

// Gives the slot a request's parameters. The layers start afresh, and learn of all its tokens next.
INLINE End start(const ChangeArgs& args, Row& row) {
  const long long* given = unpack(args, row);
  End end = args.change == kAdmit     ? admit(args, row, given)
            : args.change == kRestore ? restore(row, given)
                                      : update(row, *given);
  publish(row.state.core.length, 0);
  reset_layers(row);
  return end;
}

// Adds tokens up to the first that finishes the request. Row i has the tokens from entry i of the
// payload to entry i + 1; or, without a payload, up to `width` of them, ended by a negative id.
INLINE End append(const ChangeArgs& args, Row& row) {
  const long long* bounds = static_cast<const long long*>(args.payload);
  long long first = bounds ? bounds[blockIdx.x] : blockIdx.x * args.width;
  long long given = bounds ? bounds[blockIdx.x + 1] - first : args.width;
  const long long* tokens = static_cast<const long long*>(args.new_tokens) + first;
  if (args.padded) given = without_padding(tokens, given);
  int from = row.length(), room = row.max_seq_len - from, n = given < room ? given : room;
  int valid = copy_tokens(row, from, tokens, n);

  // The earliest finish, as 8 * length + reason.
  int end = 8 * (from + valid) + 7;
  prepare_finishes(row, from, from + valid);
  for (int length = from + 1 + warp(); 8 * length < end; length += kWarps)
    if (int reason = finish_reason(row, length)) end = 8 * length + reason;
  end = block_min(end);
  int length = end / 8, finish = end % 8;
  if (finish == 7) finish = valid < n && (bounds || tokens[valid] >= 0) ? kError : kNone;
  if (finish == kError) publish<unsigned char>(row.state.core.fault, kUnknownId);

  if (row.state.core.logprobs >= 0) {
    int output = length - row.prompt_length();
    for (int i = max(row.generated(), output - kRewindWindow) + threadIdx.x; i < output;
         i += kThreads)
      sum_before(row, i) = row.state.core.cum_log_prob;
  }
  if (args.change == kResume) publish(row.state.core.sums_from, length - row.prompt_length());
  return {length, finish};
}

// Takes back the last n tokens of the output.
INLINE End take_back(int n, Row& row) {
  auto& core = row.state.core;
  int left = row.generated() - n;
  // Without log-probs, a sum can be left from before an update: see `update`.
  bool changes = core.logprobs >= 0 || (left < core.sums_from && core.cum_log_prob != 0);
  if (changes) {
    float unknown = NOT_A_NUMBER;
    publish(core.cum_log_prob, !left                    ? 0
                               : left >= core.sums_from ? sum_before(row, left)
                                                        : unknown);
  }
  return {row.length() - n, kNone};
}

// One kernel serves every change of a sequence, so that the layers' hooks are compiled once. For a
// rewind, the payload holds each row's n.
KERNEL change_slots(const ChangeArgs args) {
  Row& row = open_own_slot(args);
  End end;
  if (args.change == kAdmit || args.change == kRestore || args.change == kUpdate) {
    end = start(args, row);
  } else if (args.change == kRewind) {
    long long n = static_cast<const long long*>(args.payload)[blockIdx.x];
    if (!row.state.core.live || n == 0) return;
    if (n < 0 || n > row.generated()) return fail(kLongRewind);
    end = take_back(n, row);
  } else {
    if (!row.running()) return;
    end = append(args, row);
  }
  move_end(row, end.length, end.finish);
}

KERNEL release(const SlotArgs args) {
  Row& row = open_own_slot(args);
  if (threadIdx.x == 0) row.state.core.live = row.state.core.uses = 0;
  if (warp() == 0) store_state();
}

// The threads of `blocks` blocks, of which this is number `block`: copy n items.
template <class T>
INLINE void copy_items(T* to, const T* from, long long n, int block, int blocks) {
  constexpr int kInFlight = 4;  // loads of each thread, so that few blocks fill the memory bus
  long long stride = blocks * kThreads, i = block * kThreads + threadIdx.x;
#pragma unroll 1
  for (; i < n; i += kInFlight * stride) {
    T items[kInFlight] = {};
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      if (i + j * stride < n) items[j] = from[i + j * stride];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      if (i + j * stride < n) to[i + j * stride] = items[j];
  }
}

// Copies requests: the state, the tokens and sums so far, and the tables of the layers in use.
// `args.blocks` blocks share each copy. Targets differ, and none is a source, so none can race.
KERNEL fork_slots(const ForkArgs args) {
  Row& row = shared().row;
  int pair = blockIdx.x / args.blocks, block = blockIdx.x % args.blocks;
  auto slot_in = [&](const unsigned char* bytes) -> long long {
    return bytes[3 * pair] | bytes[3 * pair + 1] << 8 | bytes[3 * pair + 2] << 16;
  };
  long long source = slot_in(args.sources);
  await_predecessor();
  if (warp() == 0) {
    open_slot(args, source);
    if (lane() == 0 && args.seeded) row.state.core.seed = args.seeds[pair];
    sync_warp();
    point_at_slot(args, slot_in(args.targets));
    if (block == 0) store_state();
  }
  __syncthreads();

  auto copy_bytes = [&](void* to, const void* from, long long bytes) {  // rounded up to 16
    copy_items(static_cast<uint4*>(to), static_cast<const uint4*>(from), (bytes + 15) / 16, block,
               args.blocks);
  };
  const int* tokens = static_cast<const int*>(args.tokens) + source * args.max_seq_len;
  if (args.max_seq_len % 4 == 0) {
    copy_bytes(row.tokens(), tokens, 4ll * row.length());
  } else {
    copy_items(row.tokens(), tokens, row.length(), block, args.blocks);
  }
  const Tables& tables = static_cast<const Tables*>(args.tables)[source];
  if (row.state.core.logprobs >= 0)
    copy_bytes(row.tables().core.sums, tables.core.sums, 4 * min(row.generated(), kRewindWindow));
  LayerBits uses = row.state.core.uses;
#pragma unroll 1
  for (int layer = 0; uses; ++layer, uses /= 2) {
    if (uses % 2 == 0) continue;
    long long first = args.table_starts[layer], end = args.table_starts[layer + 1];
    copy_items(reinterpret_cast<uint4*>(&row.tables()) + first,
               reinterpret_cast<const uint4*>(&tables) + first, end - first, block, args.blocks);
  }
}

// Stores slots that travel as launch arguments, which is quicker than a copy and needs no staging.
KERNEL put_slots(const PutArgs args) {
  await_predecessor();
  for (int i = threadIdx.x; i < args.count; i += kThreads)
    static_cast<int*>(args.target)[i] = args.values[i];
}
