// What happens to slots between steps. One block serves one slot.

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

// Starts a request: its state, its tables and its prompt. Offsets are bytes into the payload.
INLINE End admit(const ChangeArgs& args, Row& row) {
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
  int n = row.prompt_length();
  const long long* prompt = static_cast<const long long*>(args.new_tokens) + admission.prompt;
  if (args.padded) publish(row.state.core.prompt_length, n = without_padding(prompt, n));
  bool valid = copy_tokens(row, 0, prompt, n) == n || args.placeholders;
  reset_layers(row);
  return {n, valid ? row.state.core.finish : kError};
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
  for (int length = from + 1 + warp(); 8 * length < end; length += kWarps)
    if (int reason = finish_reason(row, length)) end = 8 * length + reason;
  end = block_min(end);
  int length = end / 8, finish = end % 8;
  if (finish == 7) finish = valid < n && (bounds || tokens[valid] >= 0) ? kError : kNone;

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
  if (core.logprobs >= 0) {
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
  if (args.change == kAdmit) {
    end = admit(args, row);
  } else if (args.change == kRewind) {
    long long n = static_cast<const long long*>(args.payload)[blockIdx.x];
    if (!row.state.core.live || n == 0) return;
    if (n < 0 || n > row.generated()) return fail();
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

// Stores slots that travel as launch arguments, which is quicker than a copy and needs no staging.
KERNEL put_slots(const PutArgs args) {
  await_predecessor();
  for (int i = threadIdx.x; i < args.count; i += kThreads)
    static_cast<int*>(args.target)[i] = args.values[i];
}
