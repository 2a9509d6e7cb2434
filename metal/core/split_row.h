// The partial results of one reduction, over the parts of a split row.
//
// Such a row runs its whole kernel once per stage. Stage n makes pass n and
// saves each part's results. Later stages skip that pass, and join the saved
// results instead.
struct Parts {
  Team team;
  device float* partials;
  int64_t next; // Where the next result's values lie.
  int count;
  int own;
  bool saves;
  bool are_saved;

  // Saves this part's value, and returns where the values of all parts lie.
  INLINE int64_t save(float value) thread {
    if (saves) {
      partials[next + own] = value;
    }
    next += count;
    return next - count;
  }

  // Starts a pass over the parts. It is empty until their values are saved.
  INLINE Cursor pass() const thread {
    return Cursor{
        team.rank * kPackSize, team.size * kPackSize, are_saved ? count : 0};
  }

  INLINE Pack read(int64_t saved, Cursor cursor, float padding) const thread {
    return cursor.read(partials + saved, padding);
  }
};
