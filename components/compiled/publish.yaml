# PIPELINE DEFINITION
# Name: lorimer-publish-stage
# Description: Write the model, the summary and the report, and register the model in MLflow.
# Inputs:
#    image: str
#    run: str
# Outputs:
#    metrics: system.Metrics
#    model: system.Model
#    product: str
#    promoted: bool
#    report: system.HTML
components:
  comp-publish:
    executorLabel: exec-publish
    inputDefinitions:
      artifacts:
        base_model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          isOptional: true
        tasks:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          isOptional: true
      parameters:
        run:
          description: Where the run is stored, as `start` gave it.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
      parameters:
        product:
          parameterType: STRING
        promoted:
          parameterType: BOOLEAN
deploymentSpec:
  executors:
    exec-publish:
      container:
        args:
        - stage
        - publish
        - --retries=2
        - --run={{$.inputs.parameters['run']}}
        - --output=report={{$.outputs.artifacts['report'].path}}
        - --output=metrics={{$.outputs.artifacts['metrics'].path}}
        - --output=product={{$.outputs.parameters['product'].output_file}}
        - --output=model={{$.outputs.artifacts['model'].path}}
        - --output=promoted={{$.outputs.parameters['promoted'].output_file}}
        - --kubeflow-input={{$}}
        command:
        - lorimer
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.1
          memoryRequest: 1.073741824
          resourceCpuRequest: 100m
          resourceMemoryRequest: 1Gi
pipelineInfo:
  description: Write the model, the summary and the report, and register the model
    in MLflow.
  name: lorimer-publish-stage
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: publish
        model:
          artifactSelectors:
          - outputArtifactKey: model
            producerSubtask: publish
        report:
          artifactSelectors:
          - outputArtifactKey: report
            producerSubtask: publish
      parameters:
        product:
          valueFromParameter:
            outputParameterKey: product
            producerSubtask: publish
        promoted:
          valueFromParameter:
            outputParameterKey: promoted
            producerSubtask: publish
    tasks:
      publish:
        cachingOptions: {}
        componentRef:
          name: comp-publish
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            run:
              componentInputParameter: run
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 2
        taskInfo:
          name: publish
  inputDefinitions:
    parameters:
      image:
        description: The CPU stage image that `make images` pushed, like registry.example.com/team/lorimer:TAG.
        parameterType: STRING
      run:
        description: Where the run is stored, as `start` gave it.
        parameterType: STRING
  outputDefinitions:
    artifacts:
      metrics:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
      model:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
      report:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
    parameters:
      product:
        parameterType: STRING
      promoted:
        parameterType: BOOLEAN
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-publish:
          configMapAsVolume:
          - configMapName: lorimer-settings
            configMapNameParameter:
              runtimeValue:
                constant: lorimer-settings
            mountPath: /etc/lorimer/settings
            optional: true
          fieldPathAsEnv:
          - fieldPath: metadata.name
            name: LORIMER_POD
          - fieldPath: status.podIP
            name: LORIMER_POD_IP
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
              karpenter.sh/do-not-disrupt: 'true'
              prometheus.io/port: '24690'
              prometheus.io/scrape: 'true'
            labels:
              app.kubernetes.io/component: stage
              app.kubernetes.io/name: lorimer
              sidecar.istio.io/inject: 'false'
          secretAsVolume:
          - mountPath: /etc/lorimer/credentials
            optional: true
            secretName: lorimer-credentials
            secretNameParameter:
              runtimeValue:
                constant: lorimer-credentials
