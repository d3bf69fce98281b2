# Become the command in the arguments, and send it SIGHUP whenever what it reads has changed.
# Kubernetes updates a mounted Secret, and tells nobody.
state() {
    cat /config/slotpool.toml
    [ -z "$LLAMA_ARG_MODELS_DIR" ] || find -L "$LLAMA_ARG_MODELS_DIR" -maxdepth 2 -name '.*' -prune \
        -o -name '*.gguf' -print -o -name '*.safetensors' -print | sort
} 2>/dev/null

seen=$(state)
while sleep 10 && kill -0 $$; do
    now=$(state)
    [ "$now" = "$seen" ] || kill -HUP $$
    seen=$now
done &
exec "$@"
