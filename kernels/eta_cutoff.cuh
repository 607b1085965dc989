// Removes the tokens whose probability is below min(eta, sqrt(eta) * exp(-entropy)).
struct EtaCutoffLayer : Layer {
  static INLINE void filter(const Row& row) {
    Depths depths = measure_depths();
    const auto& state = row.state.eta_cutoff;
    keep_heavier(fminf(state.cutoff * depths.mass, state.root * exp2_fast(-depths.mean)));
  }
};
