// Stochastic gradient descent with torch's momentum, dampening and Nesterov step.
#pragma once

#include "rules/rule.h"

namespace leanstep {

struct SgdUpdate : UpdateTraits {
  static constexpr float kLargestGradient = kLargestFloat;
  using Probes = List<Formats<Format::kNone>>;
  using Variants =
      List<Formats<Format::kNone>, Formats<Format::kFloat32>, Formats<Format::kSigned8>, Formats<Format::kSigned4>>;

  struct Coefficients {
    Average buffer;
    float l2, grad_step, buffer_step;
  };

  template <class Formats, class Floats>
  static LEANSTEP_INLINE void advance(const Coefficients& c, Element<Floats>& e) {
    e.direction = mul_add(e.weight, c.l2, e.grad);
    e.first.value = c.buffer(e.first.value, e.direction);
  }

  template <class Formats, class Floats>
  static LEANSTEP_INLINE Floats delta(const Coefficients& c, Element<Floats>& e) {
    const Floats direct = e.direction * c.grad_step;
    return Formats::kHasFirst ? mul_add(e.first.value, c.buffer_step, direct) : direct;
  }

  template <class Options>
  static Needs needs(const Options& o) {
    if (o.nesterov && (!may_be_nonzero(o.momentum) || o.dampening.value != 0)) {
      throw InvalidArgument("nesterov=True needs a momentum above 0 and a dampening of 0");
    }
    return may_be_nonzero(o.momentum) ? Needs{{"momentum_buffer", Format::kSigned8}} : Needs{};
  }

  // `gain` scales the gradient, after decay has been added to it. The first gradient is not dampened.
  template <class Options>
  static LEANSTEP_INLINE Coefficients coefficients(const Options& o, double gain, double step) {
    const double lr = read(o.lr);
    const double momentum = read(o.momentum);
    const bool direct = o.nesterov || momentum == 0;
    return {{narrow(momentum), narrow(step > 1 ? gain * (1 - read(o.dampening)) : gain)},
            narrow(read(o.weight_decay)),
            narrow(direct ? lr * gain : 0),
            narrow(direct ? lr * momentum : lr)};
  }
};

struct SgdRule {
  static constexpr const char* kName = "sgd";
  using Options = SgdOptions;
  using Update = SgdUpdate;

  template <class Visit>
  static void fields(Options& o, Visit&& visit) {
    visit("lr", o.lr, Range::kNonNegative);
    visit("momentum", o.momentum, Range::kNonNegative);
    visit("dampening", o.dampening, Range::kUpToOne);
    visit("weight_decay", o.weight_decay, Range::kNonNegative);
    visit("nesterov", o.nesterov);
    visit("maximize", o.maximize);
  }

  static Needs needs(const Options& o) {
    Needs needs = Update::needs(o);
    needs.four_bits = true;
    return needs;
  }

  static LEANSTEP_INLINE Update::Coefficients prepare(const Options& o, const Progress& progress) {
    return Update::coefficients(o, 1, progress.step);
  }
};

}  // namespace leanstep
