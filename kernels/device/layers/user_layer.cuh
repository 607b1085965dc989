// Makes a `Layer` of a user's file. This text is repeated for each such layer, with USER_NAME (its
// member of `State` and `Tables`) and USER_HAS_TABLES defined. The layer is `USER_NAME::Fused`, and
// the user's names stay in `USER_NAME::own`, so none can clash with the kernels'.

namespace USER_NAME {
namespace own {

// All that a user's functions know of their row. docs/writing-a-layer.md describes it.
class Request {
  const ::Row& row;

 public:
  const decltype(::State::USER_NAME) fields;  // a copy, so that each is loaded once for a span
#if USER_HAS_TABLES
  const decltype(::Tables::USER_NAME)& tables = row.tables().USER_NAME;
#endif
  const int position = row.generated(), vocab_size = row.vocab;

  INLINE explicit Request(const ::Row& row) : row(row), fields(row.state.USER_NAME) {}

  INLINE int last_token(int back = 0) const {
    return unsigned(back) < unsigned(row.length()) ? row.token(row.length() - 1 - back) : -1;
  }
};

// Chosen only if the file has no `prepare`.
struct NothingPrepared {};
template <class Any>
INLINE NothingPrepared prepare(const Any&) {
  return {};
}

#include "generated/user.cuh"

}  // namespace own

struct Fused : Layer {
  using Request = own::Request;
  using Prepared = decltype(own::prepare(*static_cast<const Request*>(nullptr)));
  static_assert(sizeof(Prepared) <= 32 && alignof(Prepared) <= 8,
                "the result of prepare() must fit in 32 bytes");

  static constexpr bool kDense = true;

  // The result of `prepare` waits in four hidden fields of the block's copy of the state.
  static INLINE Prepared& prepared(const Row& row) {
    return *reinterpret_cast<Prepared*>(const_cast<long long*>(&row.state.USER_NAME.Prepared0));
  }

  static INLINE void configure(const Row& row, Plan&) {
    prepared(row) = own::prepare(Request(row));
  }

  // Any thread: the user's `edit`, in the form without `prepare` and in the form with it.
  template <class R>
  static INLINE float call(float logit, int token, const R& request, own::NothingPrepared) {
    return own::edit(logit, token, request);
  }
  template <class R, class P>
  static INLINE float call(float logit, int token, const R& request, const P& prepared) {
    return own::edit(logit, token, request, prepared);
  }

  static INLINE void edit(const Row& row, int id, Span& span) {
    const Request request(row);
    const Prepared ready = prepared(row);
    if (id + kSpan <= row.vocab) {
#pragma unroll
      for (int j = 0; j < kSpan; ++j) span.z[j] = call(span.z[j], id + j, request, ready);
      return;
    }
    // Ids beyond the vocabulary never reach the user. Rotating keeps the span in registers.
#pragma unroll 1
    for (int token = id; token < id + kSpan; ++token) {
      float z = token < row.vocab ? call(span.z[0], token, request, ready) : span.z[0];
#pragma unroll
      for (int j = 1; j < kSpan; ++j) span.z[j - 1] = span.z[j];
      span.z[kSpan - 1] = z;
    }
  }
};

}  // namespace USER_NAME

#undef USER_NAME
#undef USER_HAS_TABLES
