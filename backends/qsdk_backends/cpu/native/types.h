// What is needed of <type_traits>. With no C++ library to include or link, any compiler can build for any system.
#pragma once

namespace qsdk {
namespace {

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

template <class T>
struct Referred;
template <class T>
struct Referred<const T&> {
  using Type = T;
};
template <class T>
using Plain = typename Referred<T>::Type;

template <bool FIRST, class A, class B>
struct Picked {
  using Type = A;
};
template <class A, class B>
struct Picked<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Either = typename Picked<FIRST, A, B>::Type;

}  // namespace
}  // namespace qsdk
