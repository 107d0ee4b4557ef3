# Image targets, included by the root Makefile. Add CPU=1 to any of them for the CPU image,
# or ROUTER=1 for replicas behind a router.
DOCKER ?= docker
COMPOSE ?= $(shell $(DOCKER) compose version >/dev/null 2>&1 && echo $(DOCKER) compose || echo docker-compose)
routed = $(filter 1,$(ROUTER))
extra_file = $(if $(filter 1,$(CPU)),cpu,$(if $(routed),router))
# Compose reads the operator's override by itself only when no file is named.
files = compose.yaml compose/$(extra_file).yaml $(wildcard compose.override.yaml)
compose = $(COMPOSE) $(if $(extra_file),$(addprefix -f ,$(files)))
$(if $(and $(routed),$(filter 1,$(CPU))),$(error ROUTER=1 needs GPUs; leave out CPU=1))

# Compose derives the name, since it reads .env; the script makes that name a valid tag.
export_image = IMAGE=$$($(compose) config --images vllm) \
	&& IMAGE=$$(echo "$$IMAGE" | sed -E -f docker/image-name.sed) && export IMAGE

.PHONY: image up check smoke version compose-version

image up check smoke: compose-version

# An older one blames the files.
compose-version:
	@found=$$($(COMPOSE) version --short 2>/dev/null); printf '2.24\n%s\n' "$${found#v}" | sort -CV \
		|| { echo "This needs Docker Compose 2.24 or later, and found $${found:-none}." >&2; exit 2; }

image: ## Build the patched image
	@$(export_image) && $(compose) build && echo "Built $$IMAGE"

up: ## Start the server and wait until it is healthy
	@$(export_image) && python3 docker/up.py $(compose)

# Plain `docker run`, because the compose service would reserve a GPU.
check: ## Run `patch --check` inside the built image
	@$(export_image) && $(DOCKER) run --rm --pull never --network none \
		--entrypoint vllm-prefill "$$IMAGE" patch --check

smoke: ## Check the running server's logged knobs and its API
	@port=$$($(compose) exec -T vllm printenv PORT) && address=$$($(compose) port $(if $(routed),router,vllm) "$$port") \
		&& $(compose) logs --no-color vllm \
		| VLLM_API_KEY=$$($(compose) exec -T vllm printenv VLLM_API_KEY </dev/null) \
		python3 docker/smoke.py --url "http://$$address" --log -

# The version is __version__. Compose and Docker cannot read Python, so this writes it for them.
version: ## Print the version, or change it with NEW=1.2.3
ifdef NEW
	@echo '$(NEW)' | grep -qxE '[0-9]+(\.[0-9]+){2}' || { echo 'NEW must look like 1.2.3' >&2; exit 2; }
	@sed -i -E 's#(__version__ = "|image\.version="|:-vllm-prefill/)[0-9.]+#\1$(NEW)#' \
		patcher/__init__.py docker/Dockerfile compose/*.yaml
endif
	@sed -nE 's/^__version__ = "(.*)"/\1/p' patcher/__init__.py
