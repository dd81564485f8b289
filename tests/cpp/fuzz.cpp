// Feeds damaged state files to the reader, under ASan and UBSan. Usage: leanstep_fuzz [ROUNDS [SEED]]
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "owning/envelope.h"
#include "sample.h"

// The files have a few kilobytes, so ASan is to stop at any allocation over a megabyte.
extern "C" const char* __asan_default_options() { return "max_allocation_size_mb=1:malloc_context_size=0"; }  // NOLINT

namespace leanstep::test {
namespace {

constexpr std::size_t kPreamble = 24;

void demand(bool holds, const char* complaint) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", complaint);
  std::abort();
}

// Makes the length and the checksum agree with the body, so that the damage reaches the parser.
std::string repaired(std::string file) {
  file.resize(std::max(file.size(), kPreamble + 4));
  const std::uint64_t body = file.size() - kPreamble - 4;
  std::memcpy(&file[16], &body, 8);
  const std::uint32_t crc = owning::crc32(0, file.data(), file.size() - 4);
  std::memcpy(&file[file.size() - 4], &crc, 4);
  return file;
}

void mutate(std::string& file, std::mt19937_64& random) {
  constexpr std::int64_t kEdges[] = {0, 1, 2, 3, 8, 9, -1, 65535, 1 << 24, INT32_MAX, 1LL << 40, INT64_MAX, INT64_MIN};
  if (file.size() < 16) return;
  std::size_t at = random() % (file.size() - 8);
  switch (random() % 8) {
    case 0: file.erase(at, 1 + random() % 64); break;
    case 1: file.insert(at, file.substr(random() % file.size(), 1 + random() % 64)); break;
    case 2: file[at] = static_cast<char>(random()); break;
    case 3:
    case 4: file[at] = static_cast<char>(file[at] ^ (1U << random() % 8)); break;
    default:  // the next field that looks like a count, size or stride
      while (at + 9 < file.size() && (file[at] == 0 || file.compare(at + 1, 7, "\0\0\0\0\0\0\0", 7) != 0)) ++at;
      std::memcpy(&file[at], &kEdges[random() % std::size(kEdges)], 8);
  }
}

// Either the file is refused and nothing changes, or the optimizer can step and save. Any other error escapes.
bool accepts(Sample& sample, const std::string& file) {
  const std::string before = saved(sample.optimizer);
  try {
    load(sample.optimizer, file);
  } catch (const CheckpointError&) {
    demand(saved(sample.optimizer) == before, "a refused file changed the optimizer");
    return false;
  }
  try {
    sample.step(0);
  } catch (const NonFiniteError&) {  // NOLINT(bugprone-empty-catch): a fair answer to moments that are garbage
  }
  for (const Floats& weight : sample.full.weights) {
    demand(std::all_of(weight.begin(), weight.end(), [](float x) { return std::isfinite(x); }), "a weight was lost");
  }
  return true;
}

void fuzz(long rounds, std::uint64_t seed) {
  // Files meet optimizers of another storage too, which converts them.
  Sample samples[] = {Sample(8, 24), Sample(32, 32)};
  std::vector<std::string> files;
  for (Sample& sample : samples) {
    sample.step(0);
    files.push_back(saved(sample.optimizer));
    demand(repaired(files.back()) == files.back() && accepts(sample, files.back()), "a sound file was refused");
  }
  std::mt19937_64 random(seed);
  long accepted = 0;
  for (long round = 0; round < rounds; ++round) {
    Sample& sample = samples[random() % 2];
    const std::string& sound = files[random() % 2];
    std::string file = sound;
    if (round % 8 == 0) {
      file.resize(random() % file.size());
    } else {
      for (auto count = 1 + random() % 2; count > 0; --count) mutate(file, random);
    }
    if (round % 3 == 0 && file.compare(0, sound.size(), sound) != 0) {
      demand(!accepts(sample, file), "a damaged file was accepted");
    }
    accepted += accepts(sample, repaired(file)) ? 1 : 0;
  }
  std::printf("%ld of %ld repaired files were accepted\n", accepted, rounds);
  demand(accepted > rounds / 20 && accepted < rounds, "the damage does not reach the parser");
}

}  // namespace
}  // namespace leanstep::test

int main(int argc, char** argv) {
  try {
    leanstep::test::fuzz(argc > 1 ? std::stol(argv[1]) : 2000, argc > 2 ? std::stoull(argv[2]) : 1);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "an unexpected error: %s\n", error.what());
    return 1;
  }
}
