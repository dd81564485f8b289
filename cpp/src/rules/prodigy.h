// Prodigy (Mishchenko and Defazio, 2024): Adam, with steps in proportion to d, an estimate of the distance from the
// first weights p0 to the solution. The options are those of prodigyopt.
//
//   m = beta1 m + (1 - beta1) d g
//   v = beta2 v + (1 - beta2) d^2 g^2
//   s = beta3 s + (d / d0) d lr g
//   n = beta3 n + (d / d0) d lr sum(g (p0 - w))         both sums are over the whole optimizer
//   d' = max(d, d_coef n / sum(|s|))
//   w = w - d lr (m / (sqrt(v) + d' eps) + weight_decay w)
//
// kernels/survey.h keeps s, takes the two sums and updates d. The rest is Adam's update.
#pragma once

#include "rules/adam.h"

namespace leanstep {

struct ProdigyRule {
  static constexpr const char* kName = "prodigy";
  static constexpr std::array kMoments{"exp_avg", "exp_avg_sq", "s", "p0"};
  using Options = ProdigyOptions;
  using Updates = List<AdamUpdate>;

  struct SurveyCoefficients {
    Average sum;
    float l2, numerator_gain;
    int32_t is_first_step;
  };

  template <class Visit>
  static void fields(Options& o, Visit&& visit) {
    visit("lr", o.lr, Range::kNonNegative);
    visit("beta1", o.beta1, Range::kBelowOne);
    visit("beta2", o.beta2, Range::kBelowOne);
    visit("beta3", o.beta3, Range::kUpToOne);
    visit("eps", o.eps, Range::kNonNegative);
    visit("weight_decay", o.weight_decay, Range::kNonNegative);
    visit("d0", o.d0, Range::kPositive);
    visit("d_coef", o.d_coef, Range::kPositive);
    visit("growth_rate", o.growth_rate, Range::kLimit);
    visit("slice_p", o.slice_p, Range::kPositive);
    visit("decouple", o.decouple);
    visit("use_bias_correction", o.use_bias_correction);
    visit("safeguard_warmup", o.safeguard_warmup);
    visit("maximize", o.maximize);
  }

  static Needs needs(const Options& o) {
    if (o.d0 < 1e-12) throw InvalidArgument("d0 must be at least 1e-12, or the second moment underflows");
    Needs needs{
        first_moment_beside_second(o.beta1, o.beta2), {"exp_avg_sq", Format::kSquare8}, {"s", Format::kSigned8}};
    needs.survey_stride = o.slice_p;
    needs.frozen_at_zero_lr = true;
    return needs;
  }

  static LEANSTEP_INLINE double beta3(const Options& o) {
    return read(o.beta3) != 0 ? read(o.beta3) : ::sqrt(read(o.beta2));
  }

  static LEANSTEP_INLINE double step_size(const Options& o, double d, double k) {
    const double correction = ::sqrt(1 - ::pow(read(o.beta2), k)) / (1 - ::pow(read(o.beta1), k));
    return d * read(o.lr) * (o.use_bias_correction ? correction : 1);
  }

  static LEANSTEP_INLINE void update(const Options& o, DistanceEstimate& e) {
    if (e.d == 0) e.d = e.d_max = o.d0;
    const double numerator = beta3(o) * e.d_numerator + e.new_numerator;
    const double denominator = e.new_denominator;
    e.new_numerator = e.new_denominator = e.previous_d = 0;
    if (!(denominator > 0 && denominator < kNoLimit && ::fabs(numerator) < kNoLimit)) return;
    e.previous_d = e.d;
    e.d_numerator = numerator;
    e.d_denom = denominator;
    e.d_hat = o.d_coef * numerator / denominator;
    if (e.d == o.d0) e.d = max(e.d, e.d_hat);  // the first rise is free of growth_rate
    e.d_max = max(e.d_max, e.d_hat);
    e.d = min(e.d_max, e.d * o.growth_rate);
    e.k += 1;
  }

  // The survey counts as a probe.
  static LEANSTEP_INLINE AnyCoefficients prepare(const Options& o, const Progress& progress) {
    const DistanceEstimate& e = *progress.distance;
    const float l2 = o.decouple ? 0 : narrow(read(o.weight_decay));
    const double latest = e.d != 0 ? e.d : o.d0;
    if (progress.probing) {
      const double gain = latest / o.d0 * step_size(o, latest, e.k + 1);
      const double sum_gain = o.safeguard_warmup ? latest / o.d0 * latest : gain;
      SurveyCoefficients c{{narrow(beta3(o)), narrow(sum_gain)}, l2, narrow(gain), progress.step == 1 ? 1 : 0};
      // Options in a GPU's memory have not been validated, and s would remember a bad one for the rest of the run.
      if (!is_finite(c.sum.keep + c.sum.gain + c.numerator_gain)) c = {{1, 0}, l2, 0, c.is_first_step};
      return c;
    }
    // If the sums were zero, the weights wait. The kernel still runs, to count the gradients that are not finite.
    const double d = e.previous_d != 0 ? e.previous_d : latest;
    const double step = e.previous_d != 0 ? step_size(o, d, e.k) : 0;
    const double beta1 = read(o.beta1);
    const double beta2 = read(o.beta2);
    return AdamUpdate::Coefficients{{narrow(beta1), narrow((beta1 != 0 ? d : latest) * (1 - beta1))},
                                    {narrow(beta2), narrow(d * d * (1 - beta2))},
                                    l2,
                                    narrow(max(latest * read(o.eps), kLeastEps)),
                                    narrow(step),
                                    o.decouple ? narrow(read(o.weight_decay)) : 0,
                                    0};
  }
};
ProdigyRule rule_for(const ProdigyOptions&);

}  // namespace leanstep
