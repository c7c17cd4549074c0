// The little that device code takes from the standard library. NVRTC has none, so this file stands in for
// each of its headers, and a kernel needs nothing from a toolkit.
#pragma once

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FFFFFFF)
#define INT_MAX 0x7FFFFFFF
#define INT32_MAX 0x7FFFFFFF
#define UINT32_MAX 0xFFFFFFFFU

namespace std {

using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::size_t;
using ::memcpy;
using ptrdiff_t = long;
enum class byte : unsigned char {};

template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;

template <class Base, class Derived>
constexpr bool is_base_of_v = __is_base_of(Base, Derived);

template <bool Condition, class Then, class Else>
struct conditional {
  using type = Then;
};
template <class Then, class Else>
struct conditional<false, Then, Else> {
  using type = Else;
};
template <bool Condition, class Then, class Else>
using conditional_t = typename conditional<Condition, Then, Else>::type;

template <class T, T... Values>
struct integer_sequence {};

template <class T, int Left, T... Values>
struct count_up : count_up<T, Left - 1, Left - 1, Values...> {};
template <class T, T... Values>
struct count_up<T, 0, Values...> {
  using type = integer_sequence<T, Values...>;
};
template <class T, T Count>
using make_integer_sequence = typename count_up<T, Count>::type;

}  // namespace std
