#include <iostream>

#include "checks.h"

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  try {
    leanstep::cpu_instruction_set();
  } catch (const leanstep::InvalidArgument& error) {  // LEANSTEP_CPU names one that this processor lacks
    std::cout << error.what() << '\n';
    return kSkipped;
  }
  if (argc == 2 && std::string(argv[1]) == "--digests") {
    std::cout << leanstep::test::digests();
    return 0;
  }
  testing::InitGoogleTest(&argc, argv);
  if (RUN_ALL_TESTS() != 0) return 1;
  const testing::UnitTest& results = *testing::UnitTest::GetInstance();
  return results.successful_test_count() == 0 && results.skipped_test_count() != 0 ? kSkipped : 0;
}
