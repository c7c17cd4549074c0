#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace vdcores::reply {

template <class T>
struct StepResult {
  void return_value(T result) { value = std::move(result); }
  T take() { return std::move(value); }
  T value{};
};

template <>
struct StepResult<void> {
  void return_void() {}
  void take() {}
};

/// A coroutine that starts at once, and goes on for as long as there is text to read. Awaiting it gives its
/// result, or throws its error.
///
/// GCC 12 miscompiles a `co_await` within `&&`, `||` or `?:`, or around a list in braces.
template <class T = void>
class [[nodiscard]] Step {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct BackToCaller : std::suspend_always {
    std::coroutine_handle<> await_suspend(Handle ended) const noexcept { return ended.promise().caller; }
  };

  struct promise_type : StepResult<T> {
    promise_type() = default;  // an aggregate would be made from the coroutine's arguments
    Step get_return_object() { return Step(Handle::from_promise(*this)); }
    std::suspend_never initial_suspend() const noexcept { return {}; }
    BackToCaller final_suspend() const noexcept { return {}; }
    void unhandled_exception() { error = std::current_exception(); }

    std::coroutine_handle<> caller = std::noop_coroutine();
    std::exception_ptr error;
  };

  Step(Step&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  ~Step() {
    if (handle_) handle_.destroy();
  }

  bool await_ready() const { return handle_.done(); }
  void await_suspend(std::coroutine_handle<> caller) { handle_.promise().caller = caller; }
  T await_resume() {
    if (handle_.promise().error) std::rethrow_exception(handle_.promise().error);
    return handle_.promise().take();
  }

 private:
  explicit Step(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace vdcores::reply
