# Compiling, packing and running a Java program.
mkdir src
for i in $(seq 200); do
  echo "class C$i { static int f() { return java.util.List.of(1, 2).stream().mapToInt(x -> x).sum() + C$((i - 1)).f(); } }" >"src/C$i.java"
done
echo 'class C0 { static int f() { return 0; } public static void main(String[] a) { System.out.println(C200.f()); } }' >src/C0.java
javac -d classes src/*.java
jar --create --file app.jar --main-class C0 -C classes .
java -jar app.jar
