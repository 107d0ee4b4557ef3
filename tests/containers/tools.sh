# Sourced, from the repository's root. Makes `docker compose`, buildx and debootstrap available.

if ! docker version >/dev/null 2>&1; then
    echo "The container tests need a Docker engine, and \`docker version\` reaches none." >&2
    exit 2
fi

# The fetched plug-ins stay in the checkout, so the machine's own Docker set-up is left alone.
if ! { docker compose version && docker buildx version; } >/dev/null 2>&1; then
    export DOCKER_CONFIG="$PWD/.tools/docker"
    if [ ! -e "$DOCKER_CONFIG/cli-plugins" ]; then
        if ! command -v micromamba >/dev/null; then
            echo "Install Docker's Compose and buildx plug-ins, or micromamba to fetch them." >&2
            exit 2
        fi
        # Compose 5 refuses these builds of buildx, which report no version.
        micromamba create --quiet --yes --prefix "$DOCKER_CONFIG" --channel conda-forge \
            docker-compose=2.40.1 docker-buildx=0.29.1 || exit
        ln -s bin "$DOCKER_CONFIG/cli-plugins"
    fi
fi

if [ "$(id -u)" = 0 ] && ! command -v debootstrap >/dev/null; then
    apt-get update -qq && apt-get install -qq --yes debootstrap >/dev/null || exit
fi
