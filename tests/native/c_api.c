// Runs a rewritten scatter-add through ONNX Runtime's C API, with no Python in the process.
// usage: c_api tests/frozen/aggregate_sum.onnx libortweld.so
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (status == NULL) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static OrtValue* matrix(void* data, size_t bytes, int64_t rows, int64_t columns,
                        ONNXTensorElementDataType type) {
  const int64_t shape[] = {rows, columns};
  OrtMemoryInfo* memory;
  OrtValue* value;
  check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
  check(ort->CreateTensorWithDataAsOrtValue(memory, data, bytes, shape, 2, type, &value));
  ort->ReleaseMemoryInfo(memory);
  return value;
}

int main(int count, char** arguments) {
  if (count != 3) return 2;
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv* environment;
  OrtSessionOptions* options;
  OrtSession* session;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "c_api", &environment));
  check(ort->CreateSessionOptions(&options));
  check(ort->RegisterCustomOpsLibrary_V2(options, arguments[2]));
  check(ort->CreateSession(environment, arguments[1], options, &session));

  float data[] = {1, 2, 3, 4}, updates[] = {10, 20, 30, 40}, *sums;
  int64_t index[] = {1, 1};
  const char *input_names[] = {"d", "i", "u"}, *output_name = "y";
  const OrtValue* inputs[] = {
      matrix(data, sizeof(data), 2, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
      matrix(index, sizeof(index), 2, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64),
      matrix(updates, sizeof(updates), 2, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)};
  OrtValue *output = NULL, *unused = NULL;
  check(ort->Run(session, NULL, input_names, inputs, 3, &output_name, 1, &output));
  check(ort->GetTensorMutableData(output, (void**)&sums));
  const float expected[] = {1, 2, 43, 64};
  if (memcmp(sums, expected, sizeof(expected)) != 0) return fputs("wrong sums\n", stderr), 1;

  // Only ortweld's kernel words it so, which shows that the node's definition is not what ran.
  index[0] = 2;
  OrtStatus* refusal = ort->Run(session, NULL, input_names, inputs, 3, &output_name, 1, &unused);
  if (refusal == NULL ||
      !strstr(ort->GetErrorMessage(refusal), "index 2 is out of range [-2, 1]")) {
    return fputs("the kernel did not run\n", stderr), 1;
  }
  puts("the library ran through the C API");
  return 0;
}
