// An exception's reference count is kept inside libstdc++, where ThreadSanitizer cannot see it. So
// it takes the last owner's release for a race with the earlier owners.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __tsan_default_suppressions() {
  return "race:std::__exception_ptr::exception_ptr::_M_release\n";
}
