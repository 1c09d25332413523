# Every target installs what it needs. Builds run as you; only the lab and the BPF tests use sudo.

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
CARGO := CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="env $(SUDO)" cargo
CARGO_FLAGS := --release --locked
VENV := target/lint-venv

BUILD_PACKAGES := rust build-essential ca-certificates clang libclang-dev libelf-dev libsqlite3-dev \
	pkg-config zlib1g-dev
# Either of Debian's two busybox packages will do, and installing one removes the other.
LAB_PACKAGES := bpftool $(if $(wildcard /bin/busybox),,busybox) cpio debian-archive-keyring iproute2 \
	kmod netcat-openbsd nftables nmap python3-pytest qemu-system-x86 xz-utils
TEST_PACKAGES := dwarves tcpdump zstd
LINT_PACKAGES := clang-format python3-venv shellcheck

# Guest tests run on the first kernel, unless they are marked otherwise.
KERNELS := 6.1,5.10,6.12,backport
PYTHON := /usr/bin/python3 -B
lab = $(SUDO) env PATH="$$PATH:/usr/sbin:/sbin" PYTHONPATH=tests CI="$(CI)" $(PYTHON) -m lab $(1) $(PYTHON)

C_FILES := $(wildcard inspector/*/*.[ch] dom0-agent/datapath/bpf/* tests/guest/*.[ch])
SHELL_FILES := .ci/run $(wildcard scripts/*) tests/guest/init

.PHONY: all toolchain lab demo lint format check test test-dwarf test-all fuzz bench clean
.NOTPARALLEL:

all: toolchain
	cargo build $(CARGO_FLAGS) --bins --examples

toolchain:
	@scripts/install-packages $(BUILD_PACKAGES)

lab: all
	@scripts/install-packages $(LAB_PACKAGES)

demo: lab
	@$(call lab,6.1) tests/demo.py

$(VENV)/installed: tests/requirements-lint.txt
	@scripts/install-packages $(LINT_PACKAGES)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@

lint: toolchain $(VENV)/installed
	cargo fmt --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	clang-format --dry-run --Werror $(C_FILES)
	shellcheck $(SHELL_FILES)
	$(VENV)/bin/ruff format --no-cache --check tests
	$(VENV)/bin/ruff check --no-cache tests

format: toolchain $(VENV)/installed
	cargo fmt
	clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format --no-cache tests

check: lint
	$(CARGO) test $(CARGO_FLAGS)
	rm -rf target/fuzz/*-corpus
	$(MAKE) --no-print-directory fuzz FUZZ_FLAGS='-seed=1 -runs=20000'

test: check lab
	@scripts/install-packages $(TEST_PACKAGES)
	$(call lab,$(KERNELS)) -m pytest $(PYTEST_FLAGS)

test-dwarf: lab
	@scripts/install-packages $(TEST_PACKAGES)
	$(call lab,6.1+debug) -m pytest -m debug_package

test-all: check test-dwarf
	$(call lab,$(KERNELS)) -m pytest --matrix $(PYTEST_FLAGS)

FUZZ_FLAGS := -max_total_time=300
fuzz: toolchain
	@scripts/install-packages libclang-rt-dev
	scripts/fuzz $(FUZZ_FLAGS)

bench: lab
	@$(CARGO) bench --quiet --locked --bench per_packet
	@$(call lab,6.1) tests/bench.py

clean:
	rm -rf target
