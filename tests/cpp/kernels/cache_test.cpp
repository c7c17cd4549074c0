#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "runtime/cuda/host/kernel_cache.h"

namespace vdcores::gpu {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

class Cache : public ::testing::Test {
 protected:
  Cache() { fs::remove_all(root_); }
  ~Cache() override { fs::remove_all(root_); }

  fs::path entry(const std::string& key) const { return root_ / "kernels" / key; }

  const fs::path root_ = fs::path(::testing::TempDir()) / fmt::format("kernel-cache-{}", getpid());
  const KernelCache cache_{root_};
  const std::string key_ = digest_of("one"), other_ = digest_of("other");
  const CompiledCode code_{"\177ELF\0\0\377"s.append(1000, 'x'), "Used 168 registers"};
};

TEST_F(Cache, GivesBackWhatWasStoredUnderThatKey) {
  EXPECT_FALSE(cache_.find(key_));
  cache_.store(key_, code_);
  const CompiledCode found = KernelCache(root_).find(key_).value_or(CompiledCode{});
  EXPECT_EQ(found.image, code_.image);
  EXPECT_EQ(found.log, code_.log);
  fs::copy_file(entry(key_), entry(other_));
  EXPECT_FALSE(cache_.find(other_));
}

TEST_F(Cache, PassesOverAnEntryThatIsCutOffOrDamaged) {
  cache_.store(key_, code_);
  const auto size = static_cast<int>(fs::file_size(entry(key_)));
  for (const int place : {0, 31, 32, 40, size - 1}) {
    fs::resize_file(entry(key_), place);
    EXPECT_FALSE(cache_.find(key_)) << place;
    cache_.store(key_, code_);
    std::fstream(entry(key_)).seekp(place).put('?');
    EXPECT_FALSE(cache_.find(key_)) << place;
    cache_.store(key_, code_);
    EXPECT_TRUE(cache_.find(key_));
  }
}

TEST_F(Cache, OnlyItsOwnerCanWriteItWhateverTheUmask) {
  const mode_t before = umask(0);
  cache_.store(key_, code_);
  umask(before);
  constexpr fs::perms kOthersWrite = fs::perms::group_write | fs::perms::others_write;
  for (const fs::path& path : {entry(key_), entry(key_).parent_path(), root_})
    EXPECT_EQ(fs::status(path).permissions() & kOthersWrite, fs::perms::none) << path;

  fs::permissions(entry(key_), fs::perms::owner_read);
  EXPECT_TRUE(cache_.find(key_));
  fs::permissions(entry(key_), fs::perms::others_write, fs::perm_options::add);
  EXPECT_FALSE(cache_.find(key_));
}

TEST_F(Cache, PassesOverAnotherUsersEntry) {
  cache_.store(key_, code_);
  if (chown(entry(key_).c_str(), geteuid() + 1, -1) != 0) GTEST_SKIP() << "only root can give a file away";
  EXPECT_FALSE(cache_.find(key_));
}

// As root, this is a container's cache, which its build filled for a user without rights.
TEST_F(Cache, IsStillReadWhereItCannotBeWritten) {
  constexpr uid_t kNobody = 65534;
  cache_.store(key_, code_);
  const uid_t user = geteuid();
  fs::permissions(root_ / "kernels", fs::perms::owner_write, fs::perm_options::remove);
  if (user == 0 && seteuid(kNobody) != 0) GTEST_SKIP() << "root can write anywhere, and must stay root";
  EXPECT_THAT([&] { cache_.store(other_, code_); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("cannot be written: Permission denied")));
  EXPECT_EQ(cache_.find(key_).value_or(CompiledCode{}).image, code_.image);
  ASSERT_EQ(seteuid(user), 0);
  fs::permissions(root_ / "kernels", fs::perms::owner_write, fs::perm_options::add);
}

TEST_F(Cache, SaysWhyItCannotBeWritten) {
  std::ofstream(root_) << "a file";
  EXPECT_THAT([&] { cache_.store(key_, code_); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("cannot be written: Not a directory")));
  EXPECT_FALSE(cache_.find(key_));
}

TEST_F(Cache, DropsWhatWasUsedLongestAgoAndNothingThatIsNotItsOwn) {
  const KernelCache small(root_, 2500);
  small.store(key_, code_);
  small.store(other_, code_);
  std::ofstream(entry("notes.txt")) << code_.image;
  for (int hours = 3; const std::string& name : {"notes.txt"s, key_, other_})
    fs::last_write_time(entry(name), fs::file_time_type::clock::now() - std::chrono::hours(hours--));
  EXPECT_TRUE(small.find(key_));
  small.store(digest_of("third"), code_);
  EXPECT_TRUE(small.find(key_));
  EXPECT_FALSE(small.find(other_));
  EXPECT_TRUE(fs::exists(entry("notes.txt")));
}

TEST_F(Cache, AReaderNeverSeesPartOfWhatOthersWrite) {
  cache_.store(key_, code_);
  const auto write = [&] {
    for (int i = 0; i < 200; ++i) KernelCache(root_).store(key_, code_);
  };
  const std::jthread first(write), second(write);
  for (int i = 0; i < 2000; ++i) ASSERT_TRUE(cache_.find(key_));
}

}  // namespace
}  // namespace vdcores::gpu
