#pragma once

#include <stdexcept>

namespace vdcores {

/// The base of everything that VDCores throws. The message is written for the user.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A file, option, request, graph or program was refused. Nothing has changed.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A run failed on the device. Its results are lost, and the next run starts clean.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace vdcores
