// A table of words. Each is stored backwards, and its head, the last token t, is stored as ~t.
//
// Each lane compares one entry with the token that it would stand for, and the warp's votes tell
// which words are whole. So the time follows the table's size, however that is split into words.

#include "core/shared.cuh"

// One whole warp: looks for the words whose heads are the entries from `begin`, a multiple of 32,
// to `stop`, with their last token just before `end`. With `any_last`, that token is not compared.
// For each, one lane calls `found(head, start)`.
template <class Visit>
INLINE void find_words(const Row& row, const int* words, int count, int begin, int stop, int end,
                       bool any_last, Visit found) {
  int last = any_last ? 0 : row.token(end - 1);
  int pending = -1;  // the head of a word that has matched up to the entries at hand
#pragma unroll 1
  for (int i = begin + lane(); i - lane() < stop || pending >= 0; i += 32) {
    int entry = i < count ? words[i] : -1;
    bool fits = (entry < 0) & (i < stop) & (any_last | (~entry == last));
    if (!any_lane(fits | (pending >= 0))) continue;
    unsigned upto = ~0u >> (31 - lane()), heads = ballot(entry < 0) & upto;
    int first = heads ? 31 - __clz(heads) : 0, head = heads ? i - lane() + first : pending;
    int start = end - 1 - (i - head);
    if ((entry >= 0) & (head >= 0) & (start >= 0)) fits = row.token(start) == entry;
    bool matches = !((ballot(!fits) & upto) >> first);
    bool is_tail = i + 1 >= count || words[i + 1] < 0;
    if (matches & is_tail) found(head, start);
    pending = shuffle(matches & !is_tail ? head : -1, 31);
  }
}

// The whole block: `found(head, start)` for the words whose other tokens end `length` tokens.
template <class Visit>
INLINE void find_word_endings(const Row& row, const int* words, int count, int length,
                              Visit found) {
  int share = (count + kThreads - 1) / kThreads * 32, begin = warp() * share;
  find_words(row, words, count, begin, min(begin + share, count), length + 1, true, found);
}

// One whole warp: whether the n tokens before `a` are those before `b`.
NOINLINE bool same_tokens(const int* a, const int* b, int n) {
#pragma unroll 1
  for (int back = 1 + lane(); back - lane() <= n; back += 32)
    if (any_lane(back <= n && !same_token(a[-back], b[-back]))) return false;
  return true;
}

// One whole warp: where the shortest word that ends just before `end` starts, or -1.
NOINLINE int latest_start(const int* words, int count, int end) {
  int latest = -1;
  find_words(shared().row, words, count, 0, count, end, false,
             [&](int, int start) { latest = max(latest, start); });
  return warp_max(latest);
}
