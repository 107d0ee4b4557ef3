# Image targets, included by the root Makefile. Add CPU=1 to any of them for the CPU image.
DOCKER ?= docker
COMPOSE ?= $(shell $(DOCKER) compose version >/dev/null 2>&1 && echo $(DOCKER) compose || echo docker-compose)
compose = $(COMPOSE) $(if $(filter 1,$(CPU)),-f compose.yaml -f compose/cpu.yaml)

# Compose derives the name, since it reads .env; the script makes that name a valid tag.
export_image = IMAGE=$$($(compose) config --images) \
	&& IMAGE=$$(echo "$$IMAGE" | sed -E -f docker/image-name.sed) && export IMAGE

.PHONY: image up check smoke

image: ## Build the patched image
	@$(export_image) && $(compose) build && echo "Built $$IMAGE"

up: ## Start the server and wait until it is healthy
	@$(export_image) && { $(compose) up --detach --wait || { $(compose) logs --tail 40; exit 1; }; }

# Plain `docker run`, because the compose service would reserve a GPU.
check: ## Run `patch --check` inside the built image
	@$(export_image) && $(DOCKER) run --rm --pull never --network none \
		--entrypoint vllm-prefill "$$IMAGE" patch --check

smoke: ## Check the running server's logged knobs and its API
	@port=$$($(compose) exec -T vllm printenv PORT) && address=$$($(compose) port vllm "$$port") \
		&& $(compose) logs --no-color vllm \
		| VLLM_API_KEY=$$($(compose) exec -T vllm printenv VLLM_API_KEY </dev/null) \
		python3 docker/smoke.py --url "http://$$address" --log -
