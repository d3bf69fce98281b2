# Become the command in the arguments, and send it SIGUSR1 whenever what it reads has changed.
# Kubernetes updates a mounted Secret, and tells nobody.
state() {
    cat /config/slotpool.toml
    find -L /models -maxdepth 2 -name '.*' -prune \
        -o \( -name '*.gguf' -o -name '*.safetensors' \) -printf '%p %s %T@\n' | sort
} 2>/dev/null

# Until the server has a handler for SIGUSR1, which is signal 10, the signal would end it.
has_handler() {
    grep -q '^SigCgt:.*[2367abef]..$' /proc/$$/status
}

seen=$(state)
while sleep 10 && kill -0 $$; do
    now=$(state)
    if [ "$now" != "$seen" ] && has_handler; then
        kill -USR1 $$
        seen=$now
    fi
done &
exec "$@"
