#include "kernels/device.h"

#include "atoll/error.h"
#include "kernels/support.h"

namespace libatoll::kernels {
namespace {

using Device = BackendTest;

TEST_P(Device, QueuedCopiesRunInOrder) {
  std::mt19937 random(5);
  const Bytes sent = random_bytes(1 << 20, random);
  const Buffer up = allocate_pinned(place, sent.size());
  const Buffer down = allocate_pinned(place, sent.size());
  const Buffer scratch = allocate_scratch(place, sent.size());
  std::ranges::copy(sent, up.get());
  const auto first = copy_async(place, scratch.get(), up.get(), sent.size());
  copy_async(place, down.get(), scratch.get(), sent.size())->wait();
  EXPECT_TRUE(first->done());
  EXPECT_TRUE(same_bytes({down.get(), down.get() + sent.size()}, sent));
}

ATOLL_ON_EVERY_BACKEND(Device);

TEST(MissingGpu, IsAnErrorThatSaysSo) {
  ThreadPool pool(1);
  float value = 0;
  const TensorView view(&value, DType::float32, {1}, Place{.gpu = 999});
  try {
    make_replica({&view, 1}, Compression::int8, pool);
    FAIL() << "there is no such GPU";
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("CUDA"), std::string::npos) << error.what();
  }
}

}  // namespace
}  // namespace libatoll::kernels
