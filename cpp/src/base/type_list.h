// Lists of types, from which the kernel tables are generated.
#pragma once

#include <tuple>
#include <type_traits>

namespace leanstep {

template <class... Items>
struct List {
  static constexpr int kSize = sizeof...(Items);
};

template <class... Lists>
struct Joined;
template <class... A>
struct Joined<List<A...>> {
  using Type = List<A...>;
};
template <class... A, class... B, class... Rest>
struct Joined<List<A...>, List<B...>, Rest...> : Joined<List<A..., B...>, Rest...> {};
template <class... Lists>
using Join = typename Joined<List<>, Lists...>::Type;

template <int kIndex, class... Items>
using Nth = std::tuple_element_t<kIndex, std::tuple<Items...>>;

// The list without its repeats.
template <class Rest, class Kept = List<>>
struct Distinct {
  using Type = Kept;
};
template <class Next, class... Rest, class... Kept>
struct Distinct<List<Next, Rest...>, List<Kept...>>
    : Distinct<List<Rest...>,
               std::conditional_t<(std::is_same_v<Next, Kept> || ...), List<Kept...>, List<Kept..., Next>>> {};

template <class Item, class... Items>
constexpr int index_of(List<Items...> /*list*/) {
  int index = 0;
  static_assert((std::is_same_v<Item, Items> || ...), "not in the list");
  (void)((std::is_same_v<Item, Items> || (++index, false)) || ...);
  return index;
}

}  // namespace leanstep
