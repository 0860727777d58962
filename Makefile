# Each target installs the packages that it needs, and uses sudo only where it must.

# 0 leaves out the tests against Soft-RoCE, for hosts that offer no kernel package with it.
SOFT_ROCE ?= 1
PREFIX ?= /usr/local
# The directory of a crate that adds congestion algorithms or path policies.
PLUGIN ?=
# How long `make soak` runs, and which random choices it makes.
SOAK_SECONDS ?= 1800
SOAK_SEED ?= 1
# How long `make fuzz` runs each target, and which. No names mean all.
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?=

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
TEST := cargo test --locked --workspace --no-fail-fast $(if $(SUDO),--config 'target."cfg(unix)".runner="sudo -E"')
TEST_PACKAGES := scripts/dist target/debug target/debug/dist && netns-tests/dist/check target/debug/dist packages
SKIP := $(if $(filter 0,$(SOFT_ROCE)),--skip kernels:: --skip pingpong:: --skip one_sided:: --skip with_guest::)
SCRIPTS := .ci/run scripts/* benches/baselines/baseline netns-tests/dist/* netns-tests/guest/rxe-guest
GUEST := target/rxe-guest/initrd
OLD_GUEST := target/rxe-guest/6.1/initrd
PROMTOOL := target/promtool

.PHONY: build install dist demo libraries test test-long test-dist test-captures soak test-setup lint fuzz ebpf bench
.NOTPARALLEL:

build:
	scripts/packages build
	$(if $(PLUGIN),scripts/with-plugin '$(PLUGIN)',cargo build --locked) --release

install:
	scripts/install target/release '$(PREFIX)'

dist: build
	scripts/dist target/release target/dist

demo: build
	target/release/anyrdma demo

# `cargo test` does not build libraries that only C programs load, nor anything with the example plug-in.
libraries:
	CARGO_TARGET_DIR=target/aimd CARGO_BUILD_BUILD_DIR=target scripts/with-plugin examples/aimd
	cargo build --locked --workspace --all-targets

test: lint libraries test-setup
	$(TEST) -- $(SKIP)
	$(TEST_PACKAGES)

# Also the full matrices, many more cases of each property, and the removal of each ordering gate.
test-long: lint libraries test-setup $(if $(SKIP),,$(OLD_GUEST))
	PROPTEST_CASES=4096 $(TEST) -- $(SKIP) --include-ignored --skip third_party
	$(TEST_PACKAGES)
	scripts/ub-gates

# Every way to install, programs on newer versions of rdma-core, and the source for another CPU.
test-dist: dist
	scripts/packages dist
	netns-tests/dist/check target/dist packages bare action conda cargo aarch64

# Compares `decode` with Wireshark on the pcap files in the directory CAPTURES.
test-captures:
	scripts/packages build test
	CAPTURES='$(abspath $(CAPTURES))' $(TEST) -- --ignored --nocapture third_party

soak:
	scripts/packages build
	SOAK_SECONDS='$(SOAK_SECONDS)' SOAK_SEED='$(SOAK_SEED)' $(TEST) --test soak -- --nocapture

test-setup: $(PROMTOOL)
ifeq ($(SOFT_ROCE),0)
test-setup:
	@echo '*** The tests against Soft-RoCE are LEFT OUT, because SOFT_ROCE=0. ***'
else
test-setup: $(GUEST)
endif

$(GUEST): netns-tests/guest/rxe-guest
	scripts/packages guest
	@$< prepare || { $(SUDO) apt-get -qq update && $< prepare; } || { \
	  echo '*** This host offers no kernel package with Soft-RoCE. To leave those tests out: make test SOFT_ROCE=0 ***'; \
	  exit 1; }

$(OLD_GUEST): netns-tests/guest/rxe-guest
	$< prepare 6.1 || { $(SUDO) apt-get -qq update && $< prepare 6.1; }

$(PROMTOOL):
	scripts/promtool $@ || { $(SUDO) apt-get -qq update && scripts/promtool $@; }

lint:
	scripts/packages build test
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --locked --workspace --lib --no-deps
	shellcheck $(SCRIPTS)
	scripts/ebpf check

fuzz:
	scripts/packages build
	scripts/fuzz $(FUZZ_SECONDS) $(FUZZ_TARGETS)

ebpf:
	scripts/ebpf update

bench: build
	scripts/packages bench
	cargo build --locked --release -p anyrdma-benches
	$(SUDO) target/release/anyrdma-benches $(ARGS)
