// The compiled part of fmt 9, from its installed headers. Distributions ship it as a shared library only,
// and its header-only mode adds seconds to every source file.

#include <fmt/format-inl.h>

namespace fmt::detail {

template void vformat_to(buffer<char>&, string_view, format_args, locale_ref);
template void buffer<char>::append(const char*, const char*);
template char decimal_point_impl<char>(locale_ref);
template thousands_sep_result<char> thousands_sep_impl<char>(locale_ref);
template std::locale locale_ref::get<std::locale>() const;
template dragonbox::decimal_fp<float> dragonbox::to_decimal(float) noexcept;
template dragonbox::decimal_fp<double> dragonbox::to_decimal(double) noexcept;

}  // namespace fmt::detail
