// The result depends on neither the number of threads nor, given FMA, the instruction set.
#include <unistd.h>

#include <cstdio>
#include <set>

#include "checks.h"

namespace leanstep::test {
namespace {

std::uint64_t digest(const Training& training) {
  std::string bytes = saved(training.optimizer);
  for (const Floats& weight : training.model.weights) {
    bytes.append(reinterpret_cast<const char*>(weight.data()), 4 * weight.size());
  }
  std::uint64_t hash = 0xcbf29ce484222325U;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3U;
  return hash;
}

// The instruction set is fixed for the life of a process.
std::string digests_under(const std::string& instruction_set) {
  const std::string command =
      "LEANSTEP_CPU=" + instruction_set + " /proc/" + std::to_string(getpid()) + "/exe --digests";
  std::string text;
  FILE* const pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
  for (int c = 0; pipe != nullptr && (c = std::fgetc(pipe)) != EOF;) text += static_cast<char>(c);
  EXPECT_TRUE(pipe != nullptr && pclose(pipe) == 0);
  return text;
}

TEST(Threads, AnyNumberGivesTheSameBits) {
  Settings clipped;
  clipped.max_grad_norm = 0.5;
  const Model large({{300, 257}, {7}, {9000}});  // enough that the threads are used
  for (const Case& each : cases()) {
    std::vector<std::uint64_t> found;
    for (const int threads : {1, 2, 5}) {
      Training training(each.options, {}, clipped, large);
      training.run(2, {nullptr, threads});
      found.push_back(digest(training));
    }
    EXPECT_EQ(found, std::vector<std::uint64_t>(3, found[0])) << each.name;
  }
}

TEST(InstructionSets, ThoseWithFmaGiveTheSameBits) {
  if (cpu_instruction_sets().front() != "avx512") GTEST_SKIP() << "the processor has only one with FMA";
  const std::string wide = digests_under("avx512");
  EXPECT_NE(wide.find("ademamix"), std::string::npos);
  EXPECT_EQ(wide, digests_under("avx2"));
}

}  // namespace

std::string digests() {
  const std::pair<DType, Storage> formats[] = {{DType::kFloat32, {32}},
                                               {DType::kFloat32, {8}},
                                               {DType::kFloat32, {4}},
                                               {DType::kBFloat16, {8}},
                                               {DType::kBFloat16, {8, 4096, 24}},
                                               {DType::kFloat16, {8, 4096, 32}}};
  const std::set<std::string> four_bit_cases{"adamw", "sgd", "lion"};
  std::ostringstream text;
  for (const Case& each : cases()) {
    if (!each.elementwise) continue;
    for (const auto& [dtype, storage] : formats) {
      if (storage.state_bits == 4 && four_bit_cases.count(each.name) == 0) continue;
      Training training(each.options, storage, {}, Model({{33, 130}, {8, 545}, {7}}, dtype));
      training.run(10);
      text << each.name << ' ' << name_of(dtype) << ' ' << storage.state_bits << ' ' << storage.master_bits << ' '
           << digest(training) << '\n';
    }
  }
  return text.str();
}

}  // namespace leanstep::test
