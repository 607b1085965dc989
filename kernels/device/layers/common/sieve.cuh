// Rules out, by a rolling hash, nearly every place where none of some words ends.
//
// A change of many tokens would otherwise compare the whole list at each of them. What passes is
// still compared, so no result depends on a hash. Without `kLongChanges`, every place passes.

#include "layers/common/hash.cuh"
#include "layers/common/words.cuh"

constexpr int kSieveBits = 8 * sizeof(Sieve::bits);

// Any thread: whether a word may end just before `end`, which is among the sieve's ends.
INLINE bool passes(int sieve, int end) {
  if constexpr (!kLongChanges) return true;
  const Sieve& own = shared().sifting.sieves[sieve];
  int bit = (end - own.first_end) >> own.shift;
  return own.bits[bit / 32] >> bit % 32 & 1;
}

// The whole block: starts a sieve for the ends after `from`, up to `to`. Returns whether it is
// worth filling for words of `count` tokens. If so no end passes yet, and otherwise all do.
INLINE bool open_sieve(int sieve, int count, int from, int to) {
  if constexpr (!kLongChanges) return false;
  Sieve& own = shared().sifting.sieves[sieve];
  bool worth = count > 32 && to - from > kThreads;
  int shift = 0;
  while ((to - from) >> shift >= kSieveBits) ++shift;
  __syncthreads();
  for (int i = threadIdx.x; i < kSieveBits / 32; i += kThreads) own.bits[i] = worth ? 0 : ~0u;
  if (threadIdx.x == 0) own.first_end = from + 1, own.shift = shift;
  __syncthreads();
  return worth;
}

// One whole warp, for its share of the ends up to `to`: lets those pass whose last n tokens lie
// from `first` on and have a `wanted` hash.
template <class Wanted>
INLINE void sift(int sieve, int n, int first, int to, Wanted wanted) {
  Sieve& own = shared().sifting.sieves[sieve];
  const int* tokens = shared().row.tokens();
  int share = (to - own.first_end) / kWarps + 1, low = own.first_end + warp() * share;
  int high = min(low + share - 1, to), begin = max(low - n, first);
  if (begin + n > high) return;
  unsigned base = secret_base(tokens), far = power_of(base, n), carry = 0;
#pragma unroll 1
  for (int position = begin + lane(); position - lane() < high; position += 32) {
    unsigned hash = times(lane() ? 0 : carry, base, position < high ? tokens[position] + 1 : 0);
    if (position < high && position - n >= begin)
      hash = times(tokens[position - n] + 1, kPrime - far, hash);
    unsigned factor = base;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2, factor = times(factor, factor)) {
      unsigned before = shuffle_up(hash, distance);
      hash = times(lane() >= distance ? before : 0, factor, hash);
    }
    carry = shuffle(hash, 31);
    if (int end = position + 1; end <= high && end - n >= begin && wanted(hash)) {
      int bit = (end - own.first_end) >> own.shift;
      atomicOr(&own.bits[bit / 32], 1u << bit % 32);
    }
  }
}

// The whole block: the sieve of one word, whose n tokens are in order.
INLINE void sift_for_word(int sieve, const int* word, int n, int from, int to) {
  if (!open_sieve(sieve, n, from, to)) return;
  unsigned base = secret_base(shared().row.tokens()), own = 0;
  for (int i = 0; i < n; ++i) own = times(own, base, word[i] + 1);
  sift(sieve, n, 0, to, [&](unsigned hash) { return hash == own; });
  __syncthreads();
}

// Any thread: calls `visit(word, bit)` for a hash's three bits in a Bloom filter of 2^16.
template <class Visit>
INLINE void visit_filter_bits(unsigned hash, Visit visit) {
  Fixed mixed = hash * 0x9E3779B97F4A7C15;
  mixed = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15;
#pragma unroll
  for (int i = 0; i < 3; ++i, mixed <<= 16)
    visit(shared().sifting.filter[mixed >> 53], 1u << (mixed >> 48) % 32);
}

// The whole block: sieve 0, for a table of words that start from `first` on. It takes a pass for
// each run of words of one length, so a table in the order of length needs at most sqrt(2 count).
INLINE void sift_for_words(const int* words, int count, int first, int from, int to) {
  if (!open_sieve(0, count, from, to)) return;
  auto& filter = shared().sifting.filter;
  for (int i = threadIdx.x; i < sizeof(filter) / 4; i += kThreads) filter[i] = 0;
  __syncthreads();
  unsigned base = secret_base(shared().row.tokens());
#pragma unroll 1
  for (int head = threadIdx.x; head < count; head += kThreads) {
    if (words[head] >= 0) continue;
    unsigned hash = ~words[head] + 1, power = base;
    for (int i = head + 1; i < count && words[i] >= 0; ++i, power = times(power, base))
      hash = times(words[i] + 1, power, hash);
    visit_filter_bits(hash, [](unsigned& word, unsigned bit) { atomicOr(&word, bit); });
  }
  __syncthreads();
  auto listed = [](unsigned hash) {
    bool all = true;
    visit_filter_bits(hash, [&](unsigned word, unsigned bit) { all &= (word & bit) != 0; });
    return all;
  };
#pragma unroll 1
  for (int head = 0, last = 0; head < count; head += last) {
    int n = 1;
    while (head + n < count && words[head + n] >= 0) ++n;
    if (n != last) sift(0, n, first, to, listed);
    last = n;
  }
  __syncthreads();
}
