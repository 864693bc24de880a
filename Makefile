# `make sweep` and `make test` each set up what they need, on Debian or Ubuntu.
BIN := .venv/bin

# uv would also compile the libraries' own tests. Some files are not meant to compile.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' .venv/lib || true

APT := bash cluster/install_apt_packages.sh
COMMA := ,

# $(call install_package,PATH[EXTRAS]). create_venv.sh replaces a .venv in which the marker file remains.
define install_package
@touch .venv/incomplete
$(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python $(addprefix --constraints ,$(PIP_CONSTRAINT)) -e '$(1)'
@rm .venv/incomplete
@$(COMPILE)
@touch $@
endef

.PHONY: sweep install ffcv cloud test test-cluster lint FORCE

sweep: install
	$(BIN)/python sweeps/lr_wd.py $(ARGS)

test: lint
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# As root: it makes network and PID namespaces.
test-cluster: .venv/dev.done
	@$(APT) openssh-server openssh-client rsync postgresql
	@$(APT) --no-services slurmctld slurmd slurm-client munge bindfs
	$(BIN)/pytest -n 2 --dist loadfile -m cluster $(ARGS)

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

install: .venv/install.done
ffcv: .venv/ffcv.done
cloud: .venv/cloud.done

# Checked on every run. The file changes only when .venv is replaced, which outdates the targets below.
.venv/pyvenv.cfg: FORCE
	@bash cluster/create_venv.sh "$(PYTHON)"

.venv/install.done: .venv/pyvenv.cfg pyproject.toml cluster/constraints.txt
	@echo "Installing into .venv (about 6 GB with torch; a few minutes the first time)"
	@# On a GPU, Triton compiles its launchers with the system's C compiler.
	@! command -v nvidia-smi >/dev/null || $(APT) gcc libc6-dev
	@$(BIN)/python -m ensurepip --default-pip >/dev/null
	$(BIN)/python -m pip install --quiet --disable-pip-version-check 'uv>=0.14.1'
	$(call install_package,.)

.venv/ffcv.done: .venv/install.done
	@$(APT) g++ pkg-config libturbojpeg0-dev libopencv-dev libgl1 libglib2.0-0
	$(call install_package,.[ffcv])

.venv/cloud.done: .venv/ffcv.done
	$(call install_package,.[ffcv$(COMMA)cloud])

.venv/dev.done: .venv/cloud.done
	@$(APT) iproute2 strace
	$(call install_package,.[dev])
