void greet(const char *name);

int main(int count, char **words) { greet(words[count - 1]); }
