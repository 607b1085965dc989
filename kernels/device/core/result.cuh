// The end of every kernel that adds tokens to slots: what a row reports, and where that goes.

#include "core/shared.cuh"
#include "core/top_output.cuh"

// What a row says of its request, whether or not it has gained a token.
struct Outcome {
  int token, finish;
  float sum;
};

// Any thread. A free or invalid slot is an error, and slot -1 is none.
INLINE Outcome row_outcome(const Row& row) {
  const auto& core = row.state.core;
  if (!core.live) return {0, row.skipped ? kNone : kError, 0};
  return {row.generated() ? core.last_token : 0, core.finish, core.cum_log_prob};
}

// A `DecodeResult`, or a `VerifyResult`, which has several places for each row. Any thread.
struct Result {
  const ResultArgs& args;

  template <class T>
  INLINE T& at(unsigned long long field, long long index) const {
    return global(reinterpret_cast<T*>(args.start + field))[index];
  }
  INLINE long long& token_id(long long place) const { return at<long long>(args.token_ids, place); }
  INLINE float& log_prob(long long place) const { return at<float>(args.log_probs, place); }
  INLINE Reports reports(long long place) const {
    return {&at<long long>(args.ranks, place), &at<float>(args.entropy, place),
            &at<int>(args.num_kept, place), &at<long long>(args.kept_ids, place * args.max_kept),
            args.max_kept};
  }
  INLINE TopOutput top(long long place) const {
    place *= args.max_logprobs;
    return {&at<long long>(args.top_ids, place), &at<float>(args.top_log_probs, place),
            args.max_logprobs};
  }
  INLINE long long& path(long long draft) const { return at<long long>(args.path, draft); }
  INLINE int& num_tokens(long long row) const { return at<int>(args.num_tokens, row); }
  INLINE int& finish_reason(long long row) const { return at<int>(args.finish_reasons, row); }
  INLINE float& sum(long long row) const { return at<float>(args.cum_log_probs, row); }

  // A row of a `DecodeResult`, but for its best tokens and its reports.
  INLINE void put(long long row, Outcome outcome, int count = 0, float token_log_prob = 0) const {
    token_id(row) = outcome.token, log_prob(row) = token_log_prob;
    num_tokens(row) = count, finish_reason(row) = outcome.finish, sum(row) = outcome.sum;
  }

  // One whole warp: clears the best tokens and the reports of a place.
  INLINE void clear_by_warp(long long place) const {
    top(place).clear_by_warp();
    Reports own = reports(place);
    if (lane() == 0) *own.rank = 0, *own.entropy = 0, *own.num_kept = 0;
#pragma unroll 1
    for (int i = lane(); i < own.max_kept; i += 32) own.kept_ids[i] = -1;
  }

  // The whole block: tells the row's layers where to report.
  INLINE void open_reports(long long place) const { publish(shared().reports, reports(place)); }
};
