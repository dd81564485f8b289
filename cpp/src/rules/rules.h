// The list of optimizers. Kernel tables, names and validation are all generated from it.
#pragma once

#include <variant>

#include "rules/adafactor.h"
#include "rules/adagrad.h"
#include "rules/adam.h"
#include "rules/ademamix.h"
#include "rules/lamb.h"
#include "rules/lars.h"
#include "rules/lion.h"
#include "rules/rmsprop.h"
#include "rules/sgd.h"

namespace leanstep {

using Rules =
    List<AdamRule, SgdRule, RmspropRule, AdagradRule, LionRule, AdemamixRule, LambRule, LarsRule, AdafactorRule>;

template <class... Rule>
std::variant<typename Rule::Options...> options_of(List<Rule...>);
static_assert(std::is_same_v<decltype(options_of(Rules{})), Options>, "Rules and Options list the same optimizers");

// An update is numbered after the first rule that uses it.
template <class... Rule>
List<typename Rule::Update...> updates_of(List<Rule...>);
template <class Update>
inline constexpr int kUpdateIndex = index_of<Update>(decltype(updates_of(Rules{})){});
template <class Rule>
inline constexpr int kRuleIndex = index_of<Rule>(Rules{});

template <class Visit, class... Rule>
void for_each_rule(List<Rule...> /*rules*/, Visit&& visit) {
  (visit(Rule{}), ...);
}

// Calls visit(Rule{}, the options of that rule).
template <class AnyOptions, class Visit>
void with_rule(AnyOptions& options, Visit&& visit) {
  for_each_rule(Rules{}, [&](auto rule) {
    if (auto* own = std::get_if<typename decltype(rule)::Options>(&options)) visit(rule, *own);
  });
}

}  // namespace leanstep
