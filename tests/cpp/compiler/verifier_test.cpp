// What the verifier refuses, and that it names the task.
#include <algorithm>
#include <functional>

#include "compiler/listings.h"
#include "ops/linear/linear.h"
#include "ops/select/select.h"
#include "support/random_graph.h"
#include "support/shape_programs.h"

namespace vdcores::testing {
namespace {

/// "x" is 2 x 32, and "a" and "b" are for tasks to write.
class ByHand : public ::testing::Test {
 protected:
  ByHand() { output(graph_, "y", b_); }

  auto verifying() {
    return [this] { verified(graph_); };
  }

  Graph graph_ = graph_on(3, "link=counter");
  Value x_ = bf16_input(graph_, "x", 2, 32), a_ = graph_.result("a", 2, 32), b_ = graph_.result("b", 2, 32);
};

TEST_F(ByHand, ACycle) {
  copy_on(graph_, 0, "one", b_.all(), a_.all());
  copy_on(graph_, 1, "other", a_.all(), b_.all());
  EXPECT_THAT(verifying(), refuses("one reads 'b' before other writes it: they are in a cycle"));
}

TEST_F(ByHand, ACycleAmongTheStreams) {
  copy_on(graph_, 0, "writer", x_.all(), a_.all());
  copy_on(graph_, 0, "reader", a_.all(), b_.all());
  Program program = verified(graph_);
  std::ranges::reverse(program.cores[0].tasks);
  EXPECT_THAT([&] { VerifiedProgram{program}; },
              refuses("would deadlock: task 0 of core 0 (gather_rows 'reader') waits for 'a'"));
}

TEST_F(ByHand, AReadWithNoWriter) {
  copy_on(graph_, 1, "reader", a_.all(), b_.all());
  EXPECT_THAT(verifying(), refuses("reader reads a part of 'a' that has no writer"));
}

TEST_F(ByHand, AReadOfWhichAPartHasNoWriter) {
  copy_on(graph_, 0, "writer", x_.col_range({0, 24}), a_.col_range({0, 24}));
  copy_on(graph_, 1, "reader", a_.all(), b_.all());
  EXPECT_THAT(verifying(),
              refuses("task 0 of core 1 (gather_rows 'reader') reads a part of 'a' that has no writer"));
}

TEST_F(ByHand, TwoWriters) {
  copy_on(graph_, 0, "left", x_.col_range({0, 24}), b_.col_range({0, 24}));
  copy_on(graph_, 2, "right", x_.col_range({16, 16}), b_.col_range({16, 16}));
  EXPECT_THAT(verifying(),
              refuses("'y' has two writers: task 0 of core 0 (gather_rows 'left') and task 0 of core 2 "
                      "(gather_rows 'right')"));
}

TEST_F(ByHand, AReadOutOfBounds) {
  copy_on(graph_, 0, "reader", x_.row_range({1, 2}), b_.all());
  EXPECT_THAT(verifying(),
              refuses("(gather_rows 'reader') uses [1:3, 0:32] of 'x', out of its bounds of 2 x 32"));
}

TEST_F(ByHand, AWriteOutOfBounds) {
  copy_on(graph_, 0, "writer", x_.all(), b_.col_range({-8, 32}));
  EXPECT_THAT(verifying(), refuses("(gather_rows 'writer') uses [0:2, -8:24] of 'y', out of its bounds"));
}

TEST_F(ByHand, AWriteToAConstant) {
  copy_on(graph_, 0, "writer", {}, x_.all());
  EXPECT_THAT(verifying(), refuses("(gather_rows 'writer') writes the constant 'x'"));
}

TEST_F(ByHand, ACoreThatIsNotThere) {
  copy_on(graph_, 3, "lost", x_.all(), b_.all());
  EXPECT_THAT(verifying(), refuses("lost places a task on core 3, but h100 has 3 cores"));
}

TEST_F(ByHand, AChunkLargerThanSharedMemory) {
  copy_on(graph_, 1, "greedy", bf16_input(graph_, "large", 512, 512).all(),
          graph_.result("c", 512, 512).all());
  EXPECT_THAT(verifying(), refuses("task 0 of core 1 (gather_rows 'greedy') needs 524288 bytes at once"));
}

TEST_F(ByHand, AChunkLargerThanItsSlots) {
  copy_on(graph_, 1, "greedy", x_.all(), b_.all());
  Program program = verified(graph_);
  program.shared.rings[0].slot_bytes = 64;
  EXPECT_THAT(
      [&] { VerifiedProgram{program}; },
      refuses("(gather_rows 'greedy') streams 'x' in chunks of 128 bytes, larger than its slots of 64"));
}

/// An operator has updated the state "s", and `left_` is what it left.
class UpdatedState : public ByHand {
 protected:
  UpdatedState() {
    copy_on(graph_, 0, "output", x_.all(), b_.all());
    copy_on(graph_, 0, "first", x_.all(), left_.all().covering(Coverage::kSparse));
  }

  Range again() { return graph_.updated(left_).all().covering(Coverage::kSparse); }

  Value left_ = graph_.updated(graph_.state("s", {DType::kBf16, 2, 32}));
};

TEST_F(UpdatedState, MayBeReplacedByTheOperatorThatReadsIt) {
  copy_on(graph_, 1, "second", left_.all(), again());
  EXPECT_NO_THROW(verifying()());
}

TEST_F(UpdatedState, MustStillBeWaitedFor) {
  copy_on(graph_, 1, "second", left_.all(), again());
  Program program = verified(graph_);
  std::vector<Task>& writers = program.cores[0].tasks;
  std::swap(writers[0].signal, writers[1].signal);  // now "output" signals, before "first" has run
  EXPECT_THAT([&] { VerifiedProgram{program}; },
              refuses("(gather_rows 'second') reads 's' without waiting for its writer, task 1 of core 0"));
}

TEST_F(UpdatedState, MayNotBeReplacedUnderAnotherReader) {
  copy_on(graph_, 1, "reader", left_.all(), a_.all());
  copy_on(graph_, 2, "second", left_.all(), again());
  EXPECT_THAT(verifying(),
              refuses("(gather_rows 'reader') reads 's' without waiting for its writer, task 0 of "
                      "core 2 (gather_rows 'second')"));
}

/// Two gathers of one constant table, each through indices of its own.
class ComputedIndices : public ::testing::Test {
 protected:
  ComputedIndices() {
    constexpr int kRows = 6, kChosen = 2, kCount = kRows * kChosen;
    Graph graph = graph_on(3, "link=counter");
    const Value carried = graph.state("carried", {DType::kI32, 1, 2 * kCount});
    graph.carry_indices_in(carried);
    const Value table = bf16_input(graph, "table", 8, 32);
    for (const int first : {0, kCount}) {
      const std::string name = std::to_string(first);
      const Value scores = graph.constant("scores" + name, {DType::kF32, kRows, 8});
      const Value columns = top_k(graph, "top" + name, scores, kChosen).columns;
      output(graph, "y" + name,
             gather_computed(graph, "rows" + name, table, DType::kBf16, columns, {carried, first, first}));
    }
    program_ = verified(graph);
  }

  void expect_each_gather_refused(const std::string& refusal, const std::function<void(Load&)>& mutate) {
    int gathers = 0;
    for (size_t core = 0; core < program_.cores.size(); ++core)
      for (size_t load = 0; load < program_.cores[core].flow(Flow::kBulk).size(); ++load) {
        Program mutant = program_;
        Load& changed = mutant.cores[core].flow(Flow::kBulk)[load];
        if (!changed.gather) continue;
        ++gathers;
        mutate(changed);
        EXPECT_THAT([&] { VerifiedProgram{mutant}; }, refuses(refusal));
      }
    EXPECT_EQ(gathers, 6);
  }

 private:
  Program program_;
};

TEST_F(ComputedIndices, AGatherThatDoesNotWait) {
  expect_each_gather_refused("gathers 'table' without waiting for the writer of its indices",
                             [](Load& load) { load.link = Link::kNone; });
}

TEST_F(ComputedIndices, AGatherThatWaitsForAnotherCounter) {
  expect_each_gather_refused("gathers 'table' without waiting for the writer of its indices",
                             [](Load& load) { load.counter = 0; });
}

TEST_F(ComputedIndices, IndicesThatNobodyWrites) {
  expect_each_gather_refused("through indices that have no writer",
                             [](Load& load) { load.gather->computed_at = 22; });
}

TEST(LocalTables, MustBeWrittenHeldAndLongEnough) {
  const Program program = compile_shape("qwen3-30b-a3b", "rtx-3070", {});
  const auto with_a_load = [&](const std::function<void(Load&)>& mutate) {
    Program mutant = program;
    mutate(*std::ranges::find_if(mutant.cores[3].flow(Flow::kBulk),
                                 [](const Load& load) { return load.table >= 0; }));
    return [mutant] { VerifiedProgram{mutant}; };
  };
  EXPECT_NO_THROW(with_a_load([](Load& /*load*/) {})());
  EXPECT_THAT(with_a_load([](Load& load) { --load.after; }), refuses("experts.route' without waiting"));
  EXPECT_THAT(with_a_load([](Load& load) { ++load.table; }),
              refuses("by a local table that it does not hold"));
  EXPECT_THAT(with_a_load([](Load& load) { load.table = -1; }), refuses("disagree on a table"));
  EXPECT_THAT(with_a_load([](Load& load) { load.gather->list = 1000; }),
              refuses("words that its local table does not have"));
}

TEST(PairedLoads, NeedATwinThatCanStart) {
  Graph graph = graph_on(2, "link=counter");
  const Value x = copy(graph, "x", bf16_input(graph, "in", 32, 64));
  output(graph, "y", linear(graph, "product", x, weight(graph, "w", 64, 64)));
  const Program program = verified(graph);
  const auto with_a_twin = [&](const std::function<void(Program&, Load&)>& mutate) {
    Program mutant = program;
    mutate(mutant, mutant.cores[1].flow(Flow::kSmall).back());
    return [mutant] { VerifiedProgram{mutant}; };
  };
  EXPECT_THAT(listing(program, 1), ::testing::HasSubstr("by 32x256 counter 0 paired"));
  EXPECT_THAT(with_a_twin([](Program&, Load& twin) { twin.is_paired = false; }),
              refuses("cores 0 and 1 disagree on their paired loads"));
  EXPECT_THAT(with_a_twin([](Program&, Load& twin) { twin.chunk_cols /= 2; }),
              refuses("cores 0 and 1 disagree on their paired loads"));
  EXPECT_THAT(with_a_twin([](Program& mutant, Load&) { mutant.machine.architecture = 89; }),
              refuses("on a machine that cannot"));
}

TEST(PairedLoads, CannotWaitForEachOthersTasks) {
  Graph graph = graph_on(2, "link=counter");
  const Value x = copy(graph, "x", bf16_input(graph, "in", 32, 64)), passed = graph.result("passed", 1, 8);
  output(graph, "y", linear(graph, "product", x, weight(graph, "w", 64, 64)));
  copy_on(graph, 0, "writer", bf16_input(graph, "other", 1, 8).all(), passed.all());
  copy_on(graph, 1, "reader", passed.all(), {});
  Program program = verified(graph);
  // Core 1 reads first, but core 0 writes only after the product that both must run together.
  CoreStreams& streams = program.cores[1];
  Task &reader = streams.tasks.back(), &product = streams.tasks[streams.tasks.size() - 2];
  std::ranges::reverse(streams.flow(Flow::kSmall));
  std::swap(reader.inputs[0].load, product.inputs[1].load);
  std::swap(reader, product);
  EXPECT_THAT([&] { VerifiedProgram{program}; }, refuses("would deadlock"));
}

/// Breaks random programs in one place at a time.
class Mutants : public ::testing::Test {
 protected:
  /// `mutate(streams, load)` returns whether it changed anything.
  template <class Mutate>
  void mutate_each_load(const std::string& schedule, const std::string& refusal, Mutate mutate) {
    each_core(schedule, [&](const Program& program, size_t core) {
      for (int flow = 0; flow < kFlows; ++flow)
        for (size_t load = 0; load < program.cores[core].flows[flow].size(); ++load)
          if (Program mutant = program; mutate(mutant.cores[core], mutant.cores[core].flows[flow][load]))
            expect_refused(mutant, refusal);
    });
  }

  void each_core(const std::string& schedule, const std::function<void(const Program&, size_t core)>& visit) {
    for (uint64_t seed = 1; seed < 16; ++seed) {
      SCOPED_TRACE(seed);
      const Program program =
          verified(RandomGraph(seed, random_machine(seed), Schedule::parse(schedule)).graph());
      for (size_t core = 0; core < program.cores.size(); ++core) visit(program, core);
    }
  }

  void TearDown() override { EXPECT_GE(mutants_, 20); }

  void expect_refused(const Program& mutant, const std::string& refusal) {
    ++mutants_;
    EXPECT_THAT([&] { VerifiedProgram{mutant}; }, refuses(refusal));
  }

 private:
  int mutants_ = 0;
};

TEST_F(Mutants, ADroppedLink) {
  mutate_each_load("", "of core", [](CoreStreams&, Load& load) {
    return std::exchange(load.link, Link::kNone) != Link::kNone;
  });
}

TEST_F(Mutants, AWaitForAnotherCounter) {
  mutate_each_load("link=counter", "without waiting for its writer", [](CoreStreams&, Load& load) {
    return load.link == Link::kCounter && std::exchange(load.counter, 0) != 0;
  });
}

TEST_F(Mutants, ALocalCopyThatStartsOneTaskEarly) {
  mutate_each_load("", "without waiting for earlier tasks of its core", [](CoreStreams&, Load& load) {
    return load.link == Link::kLocal && !load.is_held() && --load.after >= 0;
  });
}

TEST_F(Mutants, AHeldLoadThatDoesNotWaitForItsPlace) {
  constexpr int kTasks = 40, kCols = kTasks * kWeightGroup;
  Graph graph = graph_on(1, "tile=16");
  output(graph, "out",
         linear(graph, "y", bf16_input(graph, "x", 1, 16), weight(graph, "w", kCols, 16),
                {.bias = bf16_input(graph, "bias", 1, kCols)}));
  const Program program = verified(graph);
  for (size_t load = 0; load < program.cores[0].flow(Flow::kBulk).size(); ++load)
    if (Program mutant = program; --mutant.cores[0].flow(Flow::kBulk)[load].after >= 0)
      expect_refused(mutant, "(linear<1> 'y') still holds 'bias' when 'bias' takes its place");
}

TEST_F(Mutants, ALoadThatWaitsForItsOwnTask) {
  mutate_each_load("", "only after it has itself finished", [](CoreStreams& streams, Load& load) {
    load.after = static_cast<int>(streams.tasks.size());
    return true;
  });
}

TEST_F(Mutants, ALoadThatNeverBecomesUrgent) {
  mutate_each_load("run_ahead=0", "only once a later task's input has come",
                   [](CoreStreams& streams, Load& load) {
                     load.urgent_at = static_cast<int>(streams.flow(Flow::kSmall).size()) + 1;
                     return true;
                   });
}

TEST_F(Mutants, ADroppedSignal) {
  each_core("link=counter", [&](const Program& program, size_t core) {
    for (size_t task = 0; task < program.cores[core].tasks.size(); ++task) {
      Program mutant = program;
      const int counter = std::exchange(mutant.cores[core].tasks[task].signal, -1);
      if (counter < 0) continue;
      expect_refused(mutant, "signals and gets");
      --mutant.counters[counter];
      expect_refused(mutant, "without waiting for its writer");
    }
  });
}

TEST_F(Mutants, AnArenaInWhichEverythingSharesOnePlace) {
  each_core("link=counter", [&](Program mutant, size_t /*core*/) {
    bool moved = false;
    for (Tensor& tensor : mutant.tensors)
      if (tensor.storage == Storage::kArena) moved = std::exchange(tensor.offset, 0) > 0 || moved;
    if (moved) expect_refused(mutant, "share memory while both may be in use");
  });
}

}  // namespace
}  // namespace vdcores::testing
