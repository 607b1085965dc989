// A table of words. Each is stored backwards, and its head, the last token t, is stored as ~t.

#include "core/row.cuh"

// Any thread: where the word with this head starts if its last token stands at position `last`.
// Negative if the tokens before that position are not the rest of the word.
INLINE int word_start(const Row& row, const int* words, int count, int head, int last) {
#pragma unroll 1
  for (int i = head + 1; i < count && words[i] >= 0; ++i)
    if (--last < 0 || row.token(last) != words[i]) return -1;
  return last;
}

// One whole warp, whose lanes share the words: the lane that finds one ending just before `end`
// calls `found(start)`.
template <class Visit>
INLINE void find_words(const Row& row, const int* words, int count, int end, Visit found) {
  int head = ~row.token(end - 1);
  if (head >= 0) return;  // a placeholder
#pragma unroll 1
  for (int i = lane(); i < count; i += 32) {
    if (words[i] != head) continue;
    int start = word_start(row, words, count, i, end - 1);
    if (start >= 0) found(start);
  }
}
