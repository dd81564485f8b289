# A compiler launcher that takes leanstep's objects from the finished build at $LEANSTEP_OBJECTS, which saves minutes.
# dispatch.cpp includes from every folder, so it is compiled all the same.
for argument; do
  [ "$previous" = -o ] && output=$argument
  previous=$argument
done
here=$(pwd)/$output
built=$LEANSTEP_OBJECTS/${here##*/out/leanstep/}
case $output in
  *dispatch.cpp*) ;;
  *) [ -f "$built" ] && exec cp "$built" "$output" ;;
esac
exec "$@"
